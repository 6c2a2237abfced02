// An old gVisor cannot save a process that holds a deleted file of the disk. So what the agent is
// asked to delete or replace is moved aside while it is held, and deleted when it no longer is.

import { randomUUID } from "node:crypto";
import { lstatSync, mkdirSync, readdirSync, realpathSync, renameSync, rmSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { GUEST_STATE_DIR } from "../../core/guest-layout.js";
import { type Bootstrap, Kernel } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { attempt } from "../errors.js";
import { listProcesses, mappedPaths, openFiles } from "../kernel/process-list.js";
import { unlessGone } from "./walk.js";

const ASIDE_DIR = `${GUEST_STATE_DIR}/held`;
const SWEEP_GAP_MS = 10_000;

let nextSweep: NodeJS.Timeout | undefined;

/** Moves the path aside if a process holds it or anything below it, and returns its new place. */
export function moveAsideIfHeld({ kernel }: Bootstrap, path: string): string | undefined {
  if (kernel !== Kernel.OLD_GVISOR) return undefined;
  if (unlessGone(() => lstatSync(path))?.dev !== lstatSync("/").dev) return undefined;
  const real = join(realpathSync(dirname(path)), basename(path));
  if (!isHeld(real, heldPaths())) return undefined;
  const aside = `${ASIDE_DIR}/${randomUUID()}`;
  mkdirSync(ASIDE_DIR, { recursive: true });
  renameSync(path, aside);
  sweepLater();
  return aside;
}

/** A rename that may replace a file. A failure leaves both paths as they were. */
export function renameOver(instance: Bootstrap, from: string, to: string): void {
  const [source, target] = [lstatSync(from), unlessGone(() => lstatSync(to))];
  const isReplaced = target?.isFile() && !source.isDirectory() && target.ino !== source.ino;
  const aside = isReplaced && moveAsideIfHeld(instance, to);
  try {
    renameSync(from, to);
  } catch (error) {
    if (aside) renameSync(aside, to);
    throw error;
  }
}

/** Deletes what was moved aside and is no longer held, and comes back later for the rest. */
export function sweepAside(): void {
  nextSweep = undefined;
  attempt(`empty ${ASIDE_DIR}`, () => {
    const names = unlessGone(() => readdirSync(ASIDE_DIR)) ?? [];
    const held = names.length > 0 ? heldPaths() : [];
    for (const path of names.map((name) => `${ASIDE_DIR}/${name}`)) {
      if (isHeld(path, held)) sweepLater();
      else rmSync(path, { recursive: true });
    }
  });
}

function sweepLater(): void {
  if (!nextSweep) nextSweep = setTimeout(sweepAside, SWEEP_GAP_MS);
}

function heldPaths(): string[] {
  const others = listProcesses().map(({ pid }) => pid);
  const open = [process.pid, ...others].flatMap(openFiles).map(({ path }) => path);
  return [...open, ...others.flatMap(mappedPaths)];
}

function isHeld(path: string, held: string[]): boolean {
  return held.some((it) => it === path || it.startsWith(`${path}/`));
}
