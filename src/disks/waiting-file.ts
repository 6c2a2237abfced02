import { fdatasyncSync, fstatSync, openSync, readSync, statfsSync, writeSync } from "node:fs";
import { constants } from "node:os";
import { libc } from "../host/libc.js";
import type { Shortage } from "./control-files.js";
import { type Backing, errnoOf } from "./fuse-file.js";

const { ENOSPC, EDQUOT } = constants.errno;
/** FALLOC_FL_PUNCH_HOLE, with the FALLOC_FL_KEEP_SIZE that it requires. */
const PUNCH_HOLE = 0x03;
/** Guests always leave this much free, for the journal. */
const SPARED_BYTES = 8 << 20;

/** What the node has written to the control files. */
export interface Controls {
  claimedBytes(): number;
  shortage(): Shortage;
}

/** A sparse file whose changes wait while the host has no room for them. */
export class WaitingFile implements Backing {
  readonly sizeBytes: number;
  readonly #fd: number;
  #isChanged = false;

  constructor(
    path: string,
    private readonly controls: Controls,
  ) {
    this.#fd = openSync(path, "r+");
    this.sizeBytes = fstatSync(this.#fd).size;
  }

  read(into: Buffer, offset: number): number {
    return readSync(this.#fd, into, 0, into.length, offset);
  }

  write(data: Buffer, offset: number): boolean {
    // This check only keeps guests out of claimed room. The write itself may still find the disk full.
    if (this.#unclaimedBytes() < data.length && this.controls.shortage() !== "take") {
      return this.#lackRoom();
    }
    return this.#change(() => {
      for (let at = 0; at < data.length; ) {
        at += writeSync(this.#fd, data, at, data.length - at, offset + at);
      }
    });
  }

  /** This gives room back, but can take a block first, to split an extent. */
  zero(offset: number, bytes: number): boolean {
    return this.#change(() => libc().fallocate(this.#fd, PUNCH_HOLE, offset, bytes));
  }

  sync(): void {
    if (this.#isChanged) fdatasyncSync(this.#fd);
    this.#isChanged = false;
  }

  #unclaimedBytes(): number {
    const { bavail, bsize } = statfsSync(`/proc/self/fd/${this.#fd}`);
    return bavail * bsize - this.controls.claimedBytes() - SPARED_BYTES;
  }

  #change(change: () => void): boolean {
    this.#isChanged = true;
    try {
      change();
      return true;
    } catch (error) {
      if ([ENOSPC, EDQUOT].includes(errnoOf(error))) return this.#lackRoom();
      throw error;
    }
  }

  #lackRoom(): false {
    if (this.controls.shortage() !== "fail") return false;
    throw Object.assign(new Error("The host has no room."), { errno: -ENOSPC });
  }
}
