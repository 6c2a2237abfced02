import { timestampMs } from "@bufbuild/protobuf/wkt";
import { type Operation, OperationState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { durationText, printable } from "./text.js";

const ERASE_LINE = "\r\x1b[K";
const LOG_INTERVAL_MS = 1000;

interface Screen {
  isTTY?: boolean;
  columns?: number;
  write(text: string): unknown;
}

/**
 * Shows operations as they go. A terminal gets one line that is rewritten, and a log gets at most
 * a line a second. Under `--json` only degradations are shown, as JSON.
 */
export class Progress {
  #status = "";
  #loggedAtMs = performance.now();

  constructor(
    private readonly screen: Screen,
    private readonly json: boolean,
  ) {}

  show(operation: Operation): void {
    const { kind, state, currentStep, progress } = operation;
    if (state === OperationState.DONE || state === OperationState.FAILED) this.#finish(operation);
    else if (!this.json) this.#update([kind, currentStep, progress].filter(Boolean).join(": "));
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

  #finish({ opId, kind, state, degraded, createdAt, finishedAt }: Operation): void {
    this.clear();
    if (this.json) {
      if (degraded) this.screen.write(`${JSON.stringify({ op_id: opId, kind, degraded })}\n`);
      return;
    }
    if (degraded) this.screen.write(`${kind}: degraded: ${printable(degraded)}\n`);
    if (state === OperationState.DONE && createdAt && finishedAt) {
      const took = durationText(timestampMs(finishedAt) - timestampMs(createdAt));
      this.screen.write(`${kind}: done in ${took}\n`);
    }
  }
}
