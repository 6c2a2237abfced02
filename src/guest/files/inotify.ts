// `fs.watch` is of no use here, because it drops the kernel's notice that events were lost.

import { closeSync, constants, readSync } from "node:fs";
import { hasErrno } from "../../core/errors.js";
import { Wakeup } from "../../core/wakeup.js";
import { libc, type PollHandle, poll } from "../kernel/libc.js";

export const IN = {
  MODIFY: 0x2,
  ATTRIB: 0x4,
  MOVED_FROM: 0x40,
  MOVED_TO: 0x80,
  CREATE: 0x100,
  DELETE: 0x200,
  MOVE_SELF: 0x800,
  Q_OVERFLOW: 0x4000,
  IGNORED: 0x8000,
  ONLYDIR: 0x100_0000,
  DONT_FOLLOW: 0x200_0000,
  EXCL_UNLINK: 0x400_0000,
  ISDIR: 0x4000_0000,
};
const O_CLOEXEC = 0x8_0000;
const HEADER_BYTES = 16;
const READ_BYTES = 16 << 10;
/** The kernel's queue is always emptied into this one, because gVisor's has no bound. */
const MAX_QUEUED_BYTES = 1 << 20;

export interface InotifyEvent {
  watch: number;
  mask: number;
  /** The same for both halves of a move. */
  cookie: number;
  /** One character for each byte. It is empty if the event is about the folder itself. */
  name: string;
}

/** A set of watched folders, and their events in order. */
export class Inotify {
  readonly #fd: number;
  readonly #poll: PollHandle;
  readonly #buffer = Buffer.allocUnsafeSlow(READ_BYTES);
  #queue: string[] = [];
  #queuedBytes = 0;
  readonly #wakeup = new Wakeup();
  readonly #watches = new Set<number>();

  constructor(private readonly closed: AbortSignal) {
    this.#fd = libc.inotifyInit(constants.O_NONBLOCK | O_CLOEXEC);
    this.#poll = poll(this.#fd, { readable: true }, () => this.#read());
    closed.addEventListener("abort", this.#wakeup.wake);
  }

  /** Gives the number by which events name the folder. */
  add(path: Buffer, mask: number): number {
    const watch = libc.inotifyAdd(this.#fd, Buffer.concat([path, Buffer.of(0)]), mask);
    this.#watches.add(watch);
    return watch;
  }

  /** It does not matter if the watch has gone with its folder. */
  remove(watch: number): void {
    this.#watches.delete(watch);
    libc.inotifyRemove(this.#fd, watch);
  }

  /** Waits for events. Once some have been lost, it gives Q_OVERFLOW for ever. */
  async next(): Promise<InotifyEvent[]> {
    while (this.#queuedBytes === 0) {
      this.closed.throwIfAborted();
      await this.#wakeup.wait();
    }
    const queued = this.#queue.shift();
    if (queued === undefined) return [{ watch: -1, mask: IN.Q_OVERFLOW, cookie: 0, name: "" }];
    this.#queuedBytes -= queued.length;
    const events = parse(Buffer.from(queued, "latin1"));
    for (const { watch, mask } of events) if (mask & IN.IGNORED) this.#watches.delete(watch);
    return events;
  }

  close(): void {
    this.closed.removeEventListener("abort", this.#wakeup.wake);
    this.#poll.close();
    // gVisor 20240729 may go on saving a closed descriptor, and fails at the folders that it still names.
    for (const watch of this.#watches) this.remove(watch);
    closeSync(this.#fd);
  }

  #read(): void {
    try {
      // The bound on the rounds lets other calls run while a workload floods the watch.
      for (let round = 0; round < 64; round++) {
        const events = this.#buffer.toString("latin1", 0, readSync(this.#fd, this.#buffer));
        this.#queuedBytes += events.length;
        const last = this.#queue.at(-1);
        if (this.#queuedBytes > MAX_QUEUED_BYTES) this.#queue = [];
        else if (last && last.length < READ_BYTES) this.#queue.splice(-1, 1, last + events);
        else this.#queue.push(events);
      }
    } catch (error) {
      if (!hasErrno(error, "EAGAIN")) throw error;
    }
    this.#wakeup.wake();
  }
}

function parse(bytes: Buffer): InotifyEvent[] {
  const events = [];
  for (let at = 0; at < bytes.length; ) {
    const end = at + HEADER_BYTES + bytes.readUInt32LE(at + 12);
    events.push({
      watch: bytes.readInt32LE(at),
      mask: bytes.readUInt32LE(at + 4),
      cookie: bytes.readUInt32LE(at + 8),
      name: bytes.toString("latin1", at + HEADER_BYTES, end).replace(/\0+$/, ""),
    });
    at = end;
  }
  return events;
}
