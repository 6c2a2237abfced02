import { closeSync, constants, readSync, writeSync } from "node:fs";
import { CHUNK_BYTES } from "../../core/chunks.js";
import { hasErrno } from "../../core/errors.js";
import { succeeds } from "../errors.js";
import { libc, type PollHandle, poll } from "../kernel/libc.js";

const F_SETFL = 4;
const F_SETPIPE_SZ = 1031;
const F_GETPIPE_SZ = 1032;
/** Output is kept and dropped in pieces of at most this size. */
const PIECE_BYTES = 64 << 10;
/** One read of a busy pipe fills a message. */
const WIDE_PIPE_BYTES = CHUNK_BYTES;
/** The most that a pipe can be made to hold without privilege. */
const MAX_PIPE_BYTES = 1 << 20;

/** Only the part of it that a read has filled takes memory. */
const scratch = Buffer.allocUnsafeSlow(WIDE_PIPE_BYTES);

/**
 * Gives a counter of the bytes that pass a descriptor. Once a pipe has carried much it is made larger,
 * so that its two ends wake each other less often. A terminal refuses that.
 */
function widenWhenBusy(fd: number): (bytes: number) => void {
  let bytesToGo = WIDE_PIPE_BYTES;
  return (bytes) => {
    if (bytesToGo <= 0) return;
    bytesToGo -= bytes;
    if (bytesToGo > 0) return;
    succeeds(() => {
      // The command may have made it larger still.
      if (libc.fcntl(fd, F_GETPIPE_SZ, 0) < WIDE_PIPE_BYTES)
        libc.fcntl(fd, F_SETPIPE_SZ, WIDE_PIPE_BYTES);
    });
  };
}

/** The agent's end of a command's output. It closes itself when the last writer has gone. */
export class Source {
  readonly #poll: PollHandle;
  readonly #count: (bytes: number) => void;
  #state: "flowing" | "paused" | "ended" = "flowing";

  constructor(
    private readonly fd: number,
    private readonly onData: (data: Buffer) => void,
    private readonly onEnd: () => void,
  ) {
    libc.fcntl(fd, F_SETFL, constants.O_NONBLOCK);
    this.#count = widenWhenBusy(fd);
    this.#poll = poll(fd, { readable: true }, () => this.#read());
  }

  get ended(): boolean {
    return this.#state === "ended";
  }

  pause(): void {
    if (this.#state !== "flowing") return;
    this.#state = "paused";
    this.#poll.stop();
  }

  resume(): void {
    if (this.#state !== "paused") return;
    this.#state = "flowing";
    this.#poll.start({ readable: true }, () => this.#read());
  }

  /** Reads what is waiting now, even while paused. */
  flush(): void {
    for (let totalBytes = 0; totalBytes <= MAX_PIPE_BYTES; ) {
      const bytes = this.#read();
      if (bytes === 0) return;
      totalBytes += bytes;
    }
  }

  #read(): number {
    if (this.ended) return 0;
    let bytes = 0;
    try {
      bytes = readSync(this.fd, scratch);
    } catch (error) {
      // Any other error is the end: a terminal reports it as EIO.
      if (hasErrno(error, "EAGAIN", "EINTR")) return 0;
    }
    if (bytes > 0) {
      this.#count(bytes);
      for (let at = 0; at < bytes; at += PIECE_BYTES) {
        this.onData(Buffer.from(scratch.subarray(at, Math.min(at + PIECE_BYTES, bytes))));
      }
    } else {
      this.#state = "ended";
      this.#poll.close();
      closeSync(this.fd);
      this.onEnd();
    }
    return bytes;
  }
}

/** The agent's end of a command's input. It takes one write at a time. */
export class Sink {
  readonly #count: (bytes: number) => void;
  #fd: number | undefined;
  #stopWaiting: (() => void) | undefined;

  constructor(fd: number) {
    libc.fcntl(fd, F_SETFL, constants.O_NONBLOCK);
    this.#count = widenWhenBusy(fd);
    this.#fd = fd;
  }

  /** Waits while the command is not reading. What it can no longer read is dropped. */
  async write(data: Uint8Array): Promise<void> {
    let offset = 0;
    while (this.#fd !== undefined && offset < data.length) {
      try {
        const bytes = writeSync(this.#fd, data, offset);
        offset += bytes;
        this.#count(bytes);
      } catch (error) {
        if (!hasErrno(error, "EAGAIN", "EINTR")) return;
        await this.#writable(this.#fd);
      }
    }
  }

  close(): void {
    this.#stopWaiting?.();
    if (this.#fd !== undefined) closeSync(this.#fd);
    this.#fd = undefined;
  }

  #writable(fd: number): Promise<void> {
    return new Promise((resolve) => {
      const handle = poll(fd, { writable: true }, () => this.#stopWaiting?.());
      this.#stopWaiting = () => {
        this.#stopWaiting = undefined;
        handle.close();
        resolve();
      };
    });
  }
}
