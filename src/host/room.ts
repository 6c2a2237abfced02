import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { type DiskReserve, MARGIN_BYTES, type Space } from "./disk-reserve.js";

/** What the instances that have a sandbox need of the disk. */
export interface Needs {
  /** What the reserve should hold. */
  reserveBytes: number;
  /** What the reserve has released for instances that are pausing or stopping. */
  spendingBytes: number;
}

export type Reserve = Pick<DiskReserve, "space" | "resize" | "announce" | "claimedPath">;

/**
 * Shares out the free space of the node's disk. Whatever writes much claims its room first, so that no
 * two rely on the same space. Guests leave claimed room alone. Other programs do not, and then the work fails.
 */
export class Room {
  /** Set once the node knows its instances. */
  needs = (): Needs => ({ reserveBytes: 0, spendingBytes: 0 });
  readonly #claims = new Set<{ bytes: number; ended: Promise<unknown> }>();

  constructor(readonly reserve: Reserve) {}

  /** The free space that the reserve may grow into. It is below 0 if that cannot be made whole. */
  leftBytes({ reserveBytes, spendingBytes }: Needs = this.needs()): number {
    const { freeBytes, reservedBytes }: Space = this.reserve.space();
    return freeBytes + reservedBytes - reserveBytes - spendingBytes - this.#claimedBytes();
  }

  /**
   * Runs work that writes up to `measure()` bytes, or refuses it. A claim counts in full until its work
   * ends, so one that does not fit waits for the others before it is refused. Work must not claim again.
   */
  async claim<T>(what: string, measure: () => Promise<number>, work: () => Promise<T>): Promise<T> {
    for (;;) {
      const bytes = await measure();
      if (bytes === 0) return work();
      const needs = this.needs();
      // A reserve that is too large must shrink before its surplus is free.
      const surplusBytes = Math.max(0, this.reserve.space().reservedBytes - needs.reserveBytes);
      const shortBytes = bytes + MARGIN_BYTES - this.leftBytes(needs);
      if (shortBytes <= 0) return this.#hold(bytes, shortBytes + surplusBytes > 0, work);
      if (this.#claims.size === 0) throw noRoom(what, shortBytes);
      await Promise.race([...this.#claims].map(({ ended }) => ended));
    }
  }

  /** Brings the reserve in line with what runs. */
  adjustReserve(): Promise<void> {
    return this.reserve.resize(() => ({
      bytes: this.needs().reserveBytes,
      claimedBytes: this.#announce(),
    }));
  }

  async #hold<T>(bytes: number, needsSurplus: boolean, work: () => Promise<T>): Promise<T> {
    let end = () => {};
    const claim = { bytes, ended: new Promise<void>((resolve) => (end = resolve)) };
    this.#claims.add(claim);
    try {
      this.#announce();
      if (needsSurplus) await this.adjustReserve();
      return await work();
    } finally {
      this.#claims.delete(claim);
      end();
      this.#announce();
    }
  }

  #announce(): number {
    const bytes = this.#claimedBytes() + this.needs().spendingBytes;
    this.reserve.announce(bytes);
    return bytes;
  }

  #claimedBytes(): number {
    return [...this.#claims].reduce((sum, { bytes }) => sum + bytes, 0);
  }
}

function noRoom(what: string, shortBytes: number): BaristaError {
  return new BaristaError(
    ErrorReason.RESOURCES_EXHAUSTED,
    `The node's disk is ${Math.ceil(shortBytes / 2 ** 20)} MiB short of room for ${what}. Free some space; "barista df" shows what takes it.`,
  );
}
