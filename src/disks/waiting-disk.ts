import { openSync, statfsSync } from "node:fs";
import { constants } from "node:os";
import { libc } from "../host/libc.js";
import { FLOCK, type Shortage } from "./control-files.js";
import { type Backing, errnoOf } from "./fuse-file.js";
import { LayeredDisk } from "./layered-disk.js";

const { ENOSPC, EDQUOT } = constants.errno;
/** Guests always leave this much free, for the journal. */
const SPARED_BYTES = 8 << 20;

/** What the node has written to the control files. */
export interface Controls {
  claimedBytes(): number;
  shortage(): Shortage;
}

/** An instance's disk, whose changes wait while the host has no room for them. It locks the folder. */
export class WaitingDisk implements Backing {
  readonly sizeBytes: number;
  readonly #folderFd: number;
  /** This path stays good if the data directory is renamed. */
  readonly #folder: string;
  #disk: LayeredDisk;
  #hasZeroed = false;

  constructor(
    folder: string,
    private readonly controls: Controls,
  ) {
    this.#folderFd = openSync(folder, "r");
    this.#folder = `/proc/self/fd/${this.#folderFd}`;
    this.#disk = this.#open();
    this.sizeBytes = this.#disk.sizeBytes;
  }

  /** Whether the guest has deleted data of which the node cannot know before a sync. */
  get hasUnsavedZeros(): boolean {
    return this.#hasZeroed && this.#disk.top.hasUnsavedBits;
  }

  read(into: Buffer, offset: number): number {
    return this.#disk.read(into, offset);
  }

  write(data: Buffer, offset: number): boolean {
    // This check only keeps guests out of claimed room. The write itself may still find the disk full.
    if (this.#unclaimedBytes() < data.length && this.controls.shortage() !== "take") {
      return this.#lackRoom();
    }
    return this.#change(() => this.#disk.write(data, offset));
  }

  zero(offset: number, bytes: number): boolean {
    this.#hasZeroed = true;
    return this.#change(() => this.#disk.zero(offset, bytes));
  }

  /** It needs room only on a file system that copies on write. */
  sync(): boolean {
    this.#hasZeroed = false;
    return this.#change(() => this.#disk.sync());
  }

  /** Unlocks the synced disk until `untilReturned` ends, and then goes on with the chain that it finds. */
  lend(untilReturned: () => void): void {
    this.#disk.close();
    libc().flock(this.#folderFd, FLOCK.unlock);
    untilReturned();
    this.#disk = this.#open();
  }

  #open(): LayeredDisk {
    libc().flock(this.#folderFd, FLOCK.exclusive);
    return new LayeredDisk(this.#folder);
  }

  #unclaimedBytes(): number {
    const { bavail, bsize } = statfsSync(this.#folder);
    return bavail * bsize - this.controls.claimedBytes() - SPARED_BYTES;
  }

  #change(change: () => void): boolean {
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
    throw Object.assign(new Error("The host's disk is full."), { errno: -ENOSPC });
  }
}
