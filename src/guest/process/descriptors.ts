import { closeSync, constants, readSync, writeSync } from "node:fs";
import { hasErrno } from "../../core/errors.js";
import { libc, type PollHandle, poll } from "../kernel/libc.js";

const F_SETFL = 4;
const READ_BYTES = 64 << 10;
/** The most that a pipe can be made to hold without privilege. */
const MAX_PIPE_BYTES = 1 << 20;

const scratch = Buffer.allocUnsafeSlow(READ_BYTES);

/** The agent's end of a command's output. It closes itself when the last writer has gone. */
export class Source {
  readonly #poll: PollHandle;
  #state: "flowing" | "paused" | "ended" = "flowing";

  constructor(
    private readonly fd: number,
    private readonly onData: (data: Buffer) => void,
    private readonly onEnd: () => void,
  ) {
    libc.fcntl(fd, F_SETFL, constants.O_NONBLOCK);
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
      this.onData(Buffer.from(scratch.subarray(0, bytes)));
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
  #fd: number | undefined;
  #stopWaiting: (() => void) | undefined;

  constructor(fd: number) {
    libc.fcntl(fd, F_SETFL, constants.O_NONBLOCK);
    this.#fd = fd;
  }

  /** Waits while the command is not reading. What it can no longer read is dropped. */
  async write(data: Uint8Array): Promise<void> {
    let offset = 0;
    while (this.#fd !== undefined && offset < data.length) {
      try {
        offset += writeSync(this.#fd, data, offset);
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
