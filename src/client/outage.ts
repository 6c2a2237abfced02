import { Code, ConnectError } from "@connectrpc/connect";
import { BaristaError } from "../core/errors.js";
import { isFromNode, REASON_TRAILER } from "../core/wire-errors.js";
import { anyOf, canceled, sleep } from "./aborts.js";

const MAX_GAP_MS = 500;
/** How the library reports a connection that broke. */
const BROKEN = [Code.Unavailable, Code.Aborted, Code.Canceled];
const BROKEN_ERRNO = /^(ENOENT|EPIPE|E(HOST|NET)UNREACH|ERR_HTTP2_(GOAWAY|INVALID)_SESSION)$/;

/** Paces the retries of one call while its node is unreachable. */
export class Outage {
  #sinceMs?: number;

  constructor(
    private readonly timeoutMs: number,
    private readonly stops: (AbortSignal | undefined)[],
  ) {}

  /** Waits until the next try is due. It throws the failure if another try is pointless. */
  async waitAfter(failure: unknown): Promise<void> {
    this.#sinceMs ??= performance.now();
    const lastedMs = performance.now() - this.#sinceMs;
    const signal = anyOf(...this.stops);
    if (signal.aborted) throw canceled(signal);
    if (!isNodeAway(failure) || lastedMs >= this.timeoutMs) throw failure;
    const gapMs = Math.min(10 + lastedMs / 4, MAX_GAP_MS);
    await sleep(gapMs, signal);
  }

  /** The node has answered, so the timeout starts afresh at the next outage. */
  end(): void {
    this.#sinceMs = undefined;
  }
}

/** Whether the node is stopping or unreachable, as opposed to having refused the call. */
export function isNodeAway(failure: unknown): boolean {
  if (failure instanceof BaristaError) return isNodeAway(failure.cause);
  if (!(failure instanceof ConnectError)) return false;
  const { code, metadata, rawMessage } = failure;
  if (isFromNode(failure)) return code === Code.Unavailable && !metadata.has(REASON_TRAILER);
  const { code: errno = "" } = rootCause(failure) as NodeJS.ErrnoException;
  // A connection that closes between two messages looks like a reply without its last part.
  return (
    BROKEN.includes(code) ||
    BROKEN_ERRNO.test(errno) ||
    /missing status|incomplete envelope/.test(rawMessage)
  );
}

/** Whether a call failed before it had a connection, and so had no effect. */
export function couldNotDial(failure: unknown): boolean {
  const { syscall = "" } = rootCause(failure) as NodeJS.ErrnoException;
  return ["connect", "getaddrinfo"].includes(syscall);
}

export function rootCause(caught: unknown): unknown {
  return caught instanceof Error && caught.cause ? rootCause(caught.cause) : caught;
}
