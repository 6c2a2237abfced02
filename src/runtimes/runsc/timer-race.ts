// A current gVisor saves its tables of connections without a lock, while TCP's timers still run. A closed
// connection leaves those tables a minute later, so the save of any busy server can meet such a change.
import { setTimeout } from "node:timers/promises";
import { messageOf } from "../../core/errors.js";
import { required } from "../../core/required.js";
import type { RunDir } from "../local/run-dir.js";
import { onOneCpu } from "./cpus.js";

/** How gVisor's encoder fails when an entry has gone from under it. */
const ENTRY_HAS_GONE = /on zero Value|nil pointer dereference|unknown type: <nil>/;
/** A frozen guest closes nothing more, so its timers have all run out by then. */
const PATIENCE_MS = 130_000;
const RETRY_GAP_MS = 50;

/**
 * Repeats the save of a frozen sandbox until it meets no such change. If it meets one in the very
 * instant of its making, Go ends the process. That all but takes two CPUs, so the sandbox gets one.
 */
export async function despiteTimers(dir: RunDir, save: () => Promise<void>, signal: AbortSignal) {
  const pid = required(await dir.pid("sandbox"), "the sandbox's process");
  const giveUpMs = Date.now() + PATIENCE_MS;
  await onOneCpu(pid, async () => {
    for (;;) {
      try {
        return await save();
      } catch (error) {
        if (!ENTRY_HAS_GONE.test(messageOf(error)) || Date.now() > giveUpMs) throw error;
        await setTimeout(RETRY_GAP_MS, undefined, { signal });
      }
    }
  });
}
