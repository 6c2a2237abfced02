import { timestampMs } from "@bufbuild/protobuf/wkt";
import { printable } from "../core/printable.js";
import { hasEnded } from "../core/states.js";
import { durationText } from "../core/texts.js";
import {
  ForkMode,
  type Operation,
  OperationState,
  WakeKind,
} from "../gen/barista/node/v1alpha1/node_pb.js";

const ERASE_LINE = "\r\x1b[K";
const LOG_INTERVAL_MS = 1000;

interface Screen {
  isTTY?: boolean;
  columns?: number;
  write(text: string): unknown;
}

/**
 * Shows operations as they go. A terminal gets one line that is rewritten, and a log gets at most
 * a line a second. Under `--json` only degradations are shown, as JSON. Work with a `subject` is one
 * of many that share the screen, so only its end is shown.
 */
export class Progress {
  #status = "";
  #loggedAtMs = performance.now();

  constructor(
    private readonly screen: Screen,
    private readonly json: boolean,
    private readonly subject?: string,
  ) {}

  show(operation: Operation): void {
    const { kind, currentStep, progress } = operation;
    if (hasEnded(operation)) this.#finish(operation);
    else if (!this.json && !this.subject)
      this.#update([kind, currentStep, progress].filter(Boolean).join(": "));
  }

  /** Takes an unfinished line off the terminal. */
  clear(): void {
    if (this.screen.isTTY && this.#status) this.screen.write(ERASE_LINE);
    this.#status = "";
  }

  #update(text: string): void {
    const status = printable(text).replaceAll("\n", " ");
    if (status === this.#status) return;
    if (this.screen.isTTY) {
      // A line that wrapped could not be erased.
      this.screen.write(ERASE_LINE + status.slice(0, (this.screen.columns || 80) - 1));
    } else {
      if (performance.now() - this.#loggedAtMs < LOG_INTERVAL_MS) return;
      this.#loggedAtMs = performance.now();
      this.screen.write(`${status}\n`);
    }
    this.#status = status;
  }

  #finish(operation: Operation): void {
    const { opId, instanceId, kind, state, degraded, snapshotId, frozenMs } = operation;
    this.clear();
    if (this.json) {
      const line = JSON.stringify({ op_id: opId, instance_id: instanceId, kind, degraded });
      if (degraded) this.screen.write(`${line}\n`);
      return;
    }
    const say = (text: string) =>
      this.screen.write(`${printable([this.subject, kind, text].filter(Boolean).join(": "))}\n`);
    if (degraded) say(`degraded: ${degraded}`);
    if (state !== OperationState.DONE) return;
    if (frozenMs > 0) say(`the workload stood still for ${durationText(frozenMs)}`);
    if (operation.actualForkMode === ForkMode.COW) say("the memory is shared, copy-on-write");
    if (operation.actualForkMode === ForkMode.FULL_COPY) say("the fork has a full copy");
    if (operation.wakeKind === WakeKind.STANDBY) say("woke from standby");
    if (operation.wakeKind === WakeKind.DISK && kind === "resume") say("woke from disk");
    if (kind === "resume" && snapshotId)
      say(`the previous state is kept as snapshot ${snapshotId}`);
    const { createdAt, finishedAt } = operation;
    if (!createdAt || !finishedAt) return;
    if (operation.steps.length === 0)
      this.screen.write(`${printable(this.subject ?? kind)}: nothing to do\n`);
    else say(`done in ${durationText(timestampMs(finishedAt) - timestampMs(createdAt))}`);
  }
}
