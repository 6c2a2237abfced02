// Reads the whole page store, to repair damage while there is still little of it.
import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { messageOf } from "../../core/errors.js";
import { readRecipeWithoutRepair } from "./expand.js";
import { Damage } from "./framing.js";
import type { Job } from "./job.js";
import { isPackName, Pack, packTitle } from "./pack.js";
import { beyondRepair, scrubFile } from "./parity.js";

/** Scrubs these recipes and every pack, and returns what it found, repaired or not. */
export function scrub(outer: Job, recipePaths: string[]): string[] {
  const findings: string[] = [];
  const job = { ...outer, report: (finding: string) => void findings.push(finding) };
  const packs = new Set(readdirSync(job.dir).filter(isPackName));

  function attempt(path: string, title: string, verify: () => number, mayBeGone = false): void {
    job.throttle();
    try {
      scrubFile(job, path, title, verify);
    } catch (error) {
      if (mayBeGone && !existsSync(path)) return;
      if (error instanceof Damage) job.report(beyondRepair(error));
      else job.report(`${title} could not be scrubbed: ${messageOf(error)}`);
    }
  }

  for (const path of recipePaths) {
    const verify = () => {
      const { message, end } = readRecipeWithoutRepair(path);
      for (const { pack } of message.parts) packs.add(pack);
      return end;
    };
    attempt(path, path, verify, true);
  }
  for (const name of packs) {
    const verify = () => Pack.withoutRepair(job.dir, name, (pack) => pack.verify());
    attempt(join(job.dir, name), packTitle(name), verify);
  }
  return findings;
}
