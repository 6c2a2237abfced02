// Freezes and thaws a sandbox over its control socket, or with runsc's commands where that is not proven.
//
// gVisor counts its freezes, has no call that gives the count, and dies of one thaw too many. The commands
// keep track in runsc's state file. For the socket, a file in the run folder does.
import { existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { withDeadline } from "../../core/deadline.js";
import { messageOf } from "../../core/errors.js";
import type { RunDir } from "../local/run-dir.js";
import { COMMAND_TIMEOUT_MS, runsc } from "./command.js";
import { callSandbox, reads } from "./control-socket.js";

const PAUSE = "containerManager.Pause";
const RESUME = "containerManager.Resume";

/** The number is the format. The file is empty while a call is under way, and so in doubt after a crash. */
const MARK_FILE = "frozen-1";
const FROZEN = "frozen";

/** Whether the socket is proven, by bundle. */
const proven = new Map<string, boolean>();

/** Stops all of the guest's processes. Its network and its clock run on. */
export function freeze(dir: RunDir, bundleRef: string, signal: AbortSignal): Promise<void> {
  return withDeadline(COMMAND_TIMEOUT_MS, signal, async (deadline) => {
    if (await isFrozenBySocket(dir, deadline)) return;
    const isTrial = !proven.has(bundleRef);
    if (!(proven.get(bundleRef) ?? (await isWorthTrying(dir, deadline)))) {
      proven.set(bundleRef, false);
      return runsc(dir, ["pause"], deadline);
    }
    writeFileSync(dir.file(MARK_FILE), "");
    await callSandbox(dir, PAUSE, {}, deadline);
    writeFileSync(dir.file(MARK_FILE), FROZEN);
    if (isTrial) proven.set(bundleRef, await looksFrozen(dir, deadline));
  });
}

/** Lets a sandbox go on, if it is frozen. */
export function thaw(dir: RunDir): Promise<void> {
  return withDeadline(COMMAND_TIMEOUT_MS, new AbortController().signal, async (deadline) => {
    if (await isFrozenBySocket(dir, deadline)) {
      writeFileSync(dir.file(MARK_FILE), "");
      await callSandbox(dir, RESUME, {}, deadline);
    } else {
      await runsc(dir, ["resume"]).catch((error) => {
        if (!/cannot resume container .* in state running/.test(messageOf(error))) throw error;
      });
    }
    rmSync(dir.file(MARK_FILE), { force: true });
  });
}

/** Throws if the kernel does not answer. One that has been killed is still listed for a while. */
export async function checkAnswers(dir: RunDir, bundleRef: string, signal: AbortSignal) {
  if (proven.get(bundleRef)) await hasMethod(dir, RESUME, signal);
}

async function isFrozenBySocket(dir: RunDir, signal: AbortSignal): Promise<boolean> {
  const mark = dir.file(MARK_FILE);
  return existsSync(mark) && (readFileSync(mark, "utf8") === FROZEN || looksFrozen(dir, signal));
}

/** The half of the proof that comes before the first freeze. */
async function isWorthTrying(dir: RunDir, signal: AbortSignal): Promise<boolean> {
  try {
    for (const method of [PAUSE, RESUME]) if (!(await hasMethod(dir, method, signal))) return false;
    return !(await looksFrozen(dir, signal));
  } catch {
    signal.throwIfAborted();
    return false;
  }
}

function hasMethod(dir: RunDir, method: string, signal: AbortSignal): Promise<boolean> {
  return reads(dir, method, "no argument", signal);
}

/** Tells from the kernel's own threads, of which each of the guest's has one. */
async function looksFrozen(dir: RunDir, signal: AbortSignal): Promise<boolean> {
  const stacks = String(await callSandbox(dir, "debug.Stacks", {}, signal));
  const count = (frame: string) => stacks.split(`${frame}(`).length - 1;
  // A call whose node has died still ends.
  if (count("(*containerManager).Resume") > 0) return false;
  return count("(*containerManager).Pause") > 0 || count("(*Task).doStop") >= count("(*Task).run");
}
