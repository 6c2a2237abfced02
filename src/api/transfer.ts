// Calls that the node passes on to a guest, with a timeout on silence.
import { Code } from "@connectrpc/connect";
import type { GuestChannel, GuestClient } from "../channel/guest-channel.js";
import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { guestFailure } from "./guest-access.js";

/** A call has no total timeout, so that a file may have any size. */
const IDLE_TIMEOUT_SECONDS = 60;

type GuestCall<Result> = (guest: GuestClient, options: { signal: AbortSignal }) => Result;

/** Makes a call that has one reply. */
export function askGuest<T>(
  channel: GuestChannel,
  clientGone: AbortSignal,
  call: GuestCall<Promise<T>>,
): Promise<T> {
  return new Transfer(clientGone).run(channel, call);
}

/**
 * Relays a stream of replies, which the client may read as slowly as it likes. Whatever `call` throws
 * is reported as the guest's fault. With `mayFallSilent`, only the first reply has a timeout.
 */
export async function* streamFromGuest<T>(
  channel: GuestChannel,
  clientGone: AbortSignal,
  call: GuestCall<AsyncIterable<T>>,
  { mayFallSilent = false } = {},
): AsyncGenerator<T> {
  const transfer = new Transfer(clientGone);
  try {
    transfer.waitForGuest();
    for await (const reply of call(channel.client, { signal: transfer.signal })) {
      transfer.stopWaiting();
      yield reply;
      if (!mayFallSilent) transfer.waitForGuest();
    }
  } catch (error) {
    throw transfer.failure(channel, error);
  } finally {
    transfer.end();
  }
}

/** One call between a client and a guest. It is aborted when either is silent for too long. */
export class Transfer {
  /** Aborted when the call is given up, for whatever reason. */
  readonly signal: AbortSignal;
  readonly #givenUp = new AbortController();
  #timer: NodeJS.Timeout | undefined;

  constructor(clientGone: AbortSignal) {
    this.signal = AbortSignal.any([clientGone, this.#givenUp.signal]);
    this.signal.addEventListener("abort", () => this.stopWaiting());
  }

  async run<T>(channel: GuestChannel, call: GuestCall<Promise<T>>): Promise<T> {
    try {
      this.waitForGuest();
      return await call(channel.client, { signal: this.signal });
    } catch (error) {
      throw this.failure(channel, error);
    } finally {
      this.end();
    }
  }

  waitForGuest(): void {
    this.#wait(() => {
      const message = `The guest agent did not answer for ${IDLE_TIMEOUT_SECONDS} s. Try again, or stop and start the instance.`;
      return new BaristaError(ErrorReason.GUEST_UNREACHABLE, message);
    });
  }

  /** Waits for the client, and then starts the guest's timeout. */
  async fromClient<T>(coming: Promise<T>): Promise<T> {
    this.#wait(() => {
      const message = `Nothing came for ${IDLE_TIMEOUT_SECONDS} s, so the upload is incomplete and the file is unchanged. Send it again.`;
      return new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.DeadlineExceeded });
    });
    const { signal } = this;
    let onAbort = () => {};
    try {
      const result = await new Promise<T>((resolve, reject) => {
        coming.then(resolve, reject);
        signal.throwIfAborted();
        onAbort = () => reject(signal.reason);
        signal.addEventListener("abort", onAbort);
      });
      this.waitForGuest();
      return result;
    } catch (error) {
      return this.giveUp(error);
    } finally {
      signal.removeEventListener("abort", onAbort);
    }
  }

  stopWaiting(): void {
    clearTimeout(this.#timer);
  }

  /** Ends the call with an error that is not the guest's. */
  giveUp(error: unknown): never {
    this.#givenUp.abort(error);
    throw error;
  }

  /** What to tell the client about a call to the guest that failed. */
  failure(channel: GuestChannel, caught: unknown): unknown {
    return this.signal.aborted ? this.signal.reason : guestFailure(channel, caught);
  }

  /** Clears the timer, and cancels the call to the guest if it is still open. */
  end(): void {
    this.#givenUp.abort();
  }

  #wait(timedOut: () => BaristaError): void {
    this.stopWaiting();
    if (this.signal.aborted) return;
    this.#timer = setTimeout(() => this.#givenUp.abort(timedOut()), IDLE_TIMEOUT_SECONDS * 1000);
  }
}
