import { setTimeout } from "node:timers/promises";
import { Code } from "@connectrpc/connect";
import { ulid } from "ulid";
import { anyOf, unlessAborted } from "../client/aborts.js";
import type { CallOptions, Connection } from "../client/connection.js";
import { BaristaError, invalid } from "../core/errors.js";
import type { Instance } from "../gen/barista/node/v1alpha1/node_pb.js";
import { wholeNumber } from "./whole-number.js";

const DEFAULT_SECONDS = 60;
const RETRY_GAP_MS = 1000;
/** These mean that the instance is gone, so that there is nothing left to keep awake. */
const GONE = [Code.NotFound, Code.FailedPrecondition];

export interface LeaseOptions extends CallOptions {
  /** Each holder needs a name of its own, or it would end another's lease. */
  lease?: string;
  /** Also resumes a paused instance, and resolves once it runs. The default is false. */
  wake?: boolean;
}

export interface KeepAwakeOptions extends LeaseOptions {
  /** How long the lease outlasts a client that dies. The default is 60 s. */
  seconds?: number;
}

/** Takes or renews a lease for a fixed time. 0 ends it. */
export async function setLease(
  connection: Connection,
  instanceId: string,
  seconds: number,
  { lease, wake, signal }: LeaseOptions,
): Promise<Instance> {
  const request = { instanceId, lease, wake, seconds: wholeNumber("seconds", seconds) };
  return connection.rpc.keepAwake(request, { signal });
}

/**
 * A lease that renews itself until it is released or its client is closed. It does not keep the
 * process alive, and a renewal never wakes an instance that somebody has paused.
 */
export class LeaseHandle implements AsyncDisposable {
  readonly #released = new AbortController();
  readonly #renewing: Promise<void>;

  readonly #connection: Connection;

  private constructor(
    connection: Connection,
    private readonly instanceId: string,
    readonly name: string,
    seconds: number,
  ) {
    this.#connection = connection;
    this.#renewing = this.#renew(seconds);
  }

  /** @internal Use `InstanceHandle.keepAwake`. */
  static async take(connection: Connection, instanceId: string, options: KeepAwakeOptions) {
    const { lease = `sdk-${ulid().toLowerCase()}`, seconds = DEFAULT_SECONDS } = options;
    if (seconds === 0) throw invalid("A lease of 0 seconds holds nothing. Give at least 1.");
    await setLease(connection, instanceId, seconds, { ...options, lease });
    return new LeaseHandle(connection, instanceId, lease, seconds);
  }

  /** Ends the lease. If this fails, the lease still expires. */
  async release({ signal }: CallOptions = {}): Promise<void> {
    this.#released.abort();
    // A renewal that is on its way must not overtake the release.
    await unlessAborted(this.#renewing, signal);
    try {
      await setLease(this.#connection, this.instanceId, 0, { lease: this.name, signal });
    } catch (caught) {
      if (!GONE.includes(BaristaError.from(caught).code)) throw caught;
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (!this.#released.signal.aborted) await this.release();
  }

  async #renew(seconds: number): Promise<void> {
    const over = anyOf(this.#released.signal, this.#connection.closed);
    const periodMs = (seconds * 1000) / 3;
    for (let gapMs = periodMs; !over.aborted; ) {
      try {
        await setTimeout(gapMs, undefined, { signal: over, ref: false });
        const options = { lease: this.name, signal: AbortSignal.timeout(Math.ceil(periodMs)) };
        await setLease(this.#connection, this.instanceId, seconds, options);
        gapMs = periodMs;
      } catch (caught) {
        if (GONE.includes(BaristaError.from(caught).code)) return;
        gapMs = Math.min(periodMs, RETRY_GAP_MS);
      }
    }
  }
}
