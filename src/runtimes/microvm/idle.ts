import { setTimeout } from "node:timers/promises";
import { namesIn, readIfPresent } from "../../host/files.js";
import type { RunDir } from "../local/run-dir.js";

const LONGEST_WAIT_MS = 100;
const GAP_MS = 2;
/** One look may fall between two pieces of work. */
const IDLE_LOOKS = 2;

/**
 * Waits briefly for a guest whose workload is held to finish what it is doing, such as closing the node's
 * connection. After a restore that work would come before the first reply, and be many times slower.
 */
export async function untilIdle(dir: RunDir): Promise<void> {
  const threads = `/proc/${await dir.pid("sandbox")}/task`;
  const isRunnable = async (thread: string) =>
    /\) R [^)]*$/.test((await readIfPresent(`${threads}/${thread}/stat`)) ?? "");
  const deadline = performance.now() + LONGEST_WAIT_MS;
  for (let idleLooks = 0; idleLooks < IDLE_LOOKS && performance.now() < deadline; ) {
    await setTimeout(GAP_MS);
    const isBusy = (await Promise.all((await namesIn(threads)).map(isRunnable))).includes(true);
    idleLooks = isBusy ? 0 : idleLooks + 1;
  }
}
