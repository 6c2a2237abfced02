// Reads the whole page store, to repair damage while there is still little of it.
import { existsSync, renameSync } from "node:fs";
import { join } from "node:path";
import { messageOf } from "../../core/errors.js";
import { readRecipeWithoutRepair } from "./expand.js";
import { Damage } from "./framing.js";
import type { Job } from "./job.js";
import { missingPack, Pack, packTitle } from "./pack.js";
import { packName } from "./pack-folder.js";
import { beyondRepair, scrubFile } from "./parity.js";

/** Scrubs these recipes and every pack, and returns what it found, repaired or not. */
export function scrub(outer: Job, recipePaths: string[]): string[] {
  const findings: string[] = [];
  const job = { ...outer, report: (finding: string) => void findings.push(finding) };
  const ids = new Set(job.packs.ids());

  function attempt(title: string, work: () => void, wasDeleted = () => false): void {
    job.throttle();
    try {
      work();
    } catch (error) {
      if (wasDeleted()) return;
      if (error instanceof Damage) job.report(beyondRepair(error));
      else job.report(`${title} could not be scrubbed: ${messageOf(error)}`);
    }
  }

  for (const path of recipePaths) {
    const verify = () => {
      const { message, end } = readRecipeWithoutRepair(path);
      for (const { pack } of message.parts) ids.add(pack);
      return end;
    };
    attempt(
      path,
      () => scrubFile(job, path, path, verify),
      () => !existsSync(path),
    );
  }
  for (const id of ids) {
    const names = job.packs.namesOf(id);
    if (names.length === 0) job.report(beyondRepair(missingPack(id)));
    for (const name of names) attempt(packTitle(name), () => scrubPack(job, id, name));
  }
  return findings;
}

function scrubPack(job: Job, id: string, name: string): void {
  const path = join(job.dir, name);
  const verify = () => Pack.withoutRepair(job.dir, name, (pack) => pack.verify());
  const rightName = packName(id, scrubFile(job, path, packTitle(name), verify));
  // Release 0.1.0 wrote this one. It is now known to be whole, and has its parity.
  if (name === id) renameSync(path, join(job.dir, rightName));
  else if (name !== rightName) throw new Damage(`${packTitle(name)} does not match its name`);
}
