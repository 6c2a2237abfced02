import { guestUnreachable } from "../../channel/guest-errors.js";
import { SIGTERM } from "../../core/signals.js";
import type { ImageStore } from "../../images/image-store.js";
import type { LogStore } from "../../logs/log-store.js";
import type { Run } from "../verb.js";
import { flushGuest } from "./guest-kernel.js";
import { stopSignalOf } from "./stop-signal.js";

const REPLY_MARGIN_MS = 3000;
const LOGS_TIMEOUT_MS = 2000;
/** A guest that has just reported its workload's exit is alive, and may have megabytes left to send. */
const LAST_LOGS_TIMEOUT_MS = 30_000;

/** Brings a sandbox to an end, with all that it has written. */
export class Teardown {
  constructor(
    private readonly logs: Pick<LogStore, "record">,
    private readonly images: Pick<ImageStore, "get">,
  ) {}

  /** Asks the workload to end, and returns its exit code if it does so within the grace period. */
  async endWorkload(run: Run, graceMs: number): Promise<number | undefined> {
    if (!(await run.target.isAlive())) return undefined;
    const signal = await stopSignalOf(run, this.images);
    try {
      const options = { signal: run.signal, timeoutMs: graceMs + REPLY_MARGIN_MS };
      const reply = await run.target.guest.stopWorkload({ graceMs, signal }, options);
      if ((reply.signal || SIGTERM) !== signal) {
        run.degrade(
          "the workload got SIGTERM, because its guest agent is too old for the image's STOPSIGNAL until the next boot",
        );
      }
      return reply.exit?.code;
    } catch (error) {
      run.degrade(`the workload was killed without notice: ${guestUnreachable(error).message}`);
      return undefined;
    }
  }

  /** Fetches the output that the node does not have yet. No log is worth failing an operation for. */
  async collectLogs({ target, signal, notes }: Run): Promise<void> {
    const hasExited = notes.stopReason?.exitCode !== undefined;
    const options = { signal, timeoutMs: hasExited ? LAST_LOGS_TIMEOUT_MS : LOGS_TIMEOUT_MS };
    await this.logs
      .record(target.id, (offset) =>
        target.guest.watchWorkload({ offset, untilNow: true }, options),
      )
      .catch(() => {});
  }

  /** Ends a sandbox whose memory is not kept. */
  async release(run: Run): Promise<void> {
    if (await run.target.isAlive())
      await Promise.all([this.collectLogs(run), flushGuest(run, "release")]);
    await run.target.release();
  }
}
