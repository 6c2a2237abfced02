// A current gVisor saves its tables of connections without a lock, while TCP's timers still run. A closed
// connection leaves those tables a minute later, so the save of any busy server can meet such a change. The
// save then fails, or crashes gVisor, or gives an image that crashes at a later packet for that connection.
import { setTimeout } from "node:timers/promises";
import { messageOf } from "../../core/errors.js";
import { required } from "../../core/required.js";
import type { RunDir } from "../local/run-dir.js";
import { onOneCpu } from "./cpus.js";
import type { Saver } from "./saver.js";
import { readState } from "./state-reader.js";

/** How gVisor's encoder fails when an entry has gone from under it. */
const ENTRY_HAS_GONE =
  /on zero Value|error serializing object &wire\.Map|encodeMap|index out of range/;
/** A frozen guest closes nothing more, so its timers have all run out after these, which add up to over a minute. */
const RETRY_WAITS_MS = [0, 100, 200, 500, 1000, 1000, 2000, 2000, ...Array<number>(12).fill(5000)];

/**
 * Repeats the save of a frozen sandbox until it has met no such change. A crash all but takes two threads
 * that run at the same instant, so the sandbox gets one CPU meanwhile.
 */
export async function writeDespiteTimers(dir: RunDir, saver: Saver, signal: AbortSignal) {
  const pid = required(await dir.pid("sandbox"), "the sandbox's process");
  const write = () => onOneCpu(pid, () => saver.write());
  // A later release may write its state in another way, and must still be saved.
  const isSound = async () => !(await readState("isTorn", saver.folder).catch(() => false));
  for (const waitMs of RETRY_WAITS_MS) {
    const isDone = await write().then(isSound, (error) =>
      ENTRY_HAS_GONE.test(messageOf(error)) ? false : Promise.reject(error),
    );
    if (isDone) return;
    await setTimeout(waitMs, undefined, { signal });
  }
  // An entry that is still torn came with the image that the sandbox was restored from.
  await write();
}
