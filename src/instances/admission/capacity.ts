import { create } from "@bufbuild/protobuf";
import { BaristaError } from "../../core/errors.js";
import { displayName, HOLDING_STATES } from "../../core/states.js";
import { Remediable } from "../../engine/remedy.js";
import type { Resources } from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  ErrorReason,
  InstanceState,
  ResourcesSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { MARGIN_BYTES } from "../../host/disk-reserve.js";
import type { Needs, Reserve, Room } from "../../host/room.js";
import type { Queries } from "../../journal/queries.js";
import { type InstanceRecord, idOf } from "../../journal/records.js";
import { checkQuota } from "../../projects/quotas.js";
import type { Runtime, RuntimeSnapshots } from "../../runtimes/runtime.js";
import type { Host } from "../host.js";
import type { Standbys } from "../standbys.js";

const MIB = 1 << 20;
/** Held while any instance runs, for the journal. */
const JOURNAL_RESERVE_MIB = 32;
/** In these an instance writes its memory, or the cache of its disk, into its share of the reserve. */
const SPENDING_STATES = [InstanceState.PAUSING, InstanceState.STOPPING];

/** Decides whether an instance fits beside those that run. One that is paused or stopped counts for nothing. */
export class Capacity {
  /** While this is above 0, nothing is started or resumed. */
  drains = 0;
  /** A drain has ended, and nothing has been started or resumed since. */
  isDrained = false;

  constructor(
    private readonly host: Host,
    /** How many times over the host's memory may be promised. */
    private readonly overcommit: number,
    private readonly read: Queries,
    private readonly runtimes: Runtime[],
    readonly room: Room,
    private readonly standbys: Standbys,
  ) {
    room.needs = () => this.#needs(read.instances(HOLDING_STATES));
  }

  get reserve(): Reserve {
    return this.room.reserve;
  }

  total(): Resources {
    return this.#resources(this.host.memMib, this.reserve.space().totalBytes);
  }

  /** Processors are shared, so all of them are always on offer. */
  allocatable(): Resources {
    const running = this.read.instances(HOLDING_STATES);
    return this.#resources(this.#memoryLeftMib(running), this.#diskLeftBytes(running));
  }

  /** Throws unless the instance may be given a sandbox now, in place of any that it has. */
  admit(record: InstanceRecord): void {
    const name = displayName(record.instance);
    if (this.drains > 0) {
      const message = `The node is being drained, so ${name} cannot run now. Try again afterwards.`;
      throw new BaristaError(ErrorReason.NODE_DRAINING, message);
    }
    const holding = this.read.instances(HOLDING_STATES);
    const own = holding.find((it) => idOf(it) === idOf(record));
    const running = holding.filter((it) => it !== own);
    checkQuota(
      this.read,
      record.instance.project,
      "memMib",
      memMibOf(record) - (own ? memMibOf(own) : 0),
    );
    const leftMib = this.#memoryLeftMib(running);
    if (memMibOf(record) > leftMib) {
      throw new BaristaError(
        ErrorReason.RESOURCES_EXHAUSTED,
        `There is no room for ${name}: it needs ${memMibOf(record)} MiB of memory, and ${Math.max(0, leftMib)} MiB are left. Pause or stop another instance, or raise the node's --overcommit.`,
      );
    }
    // A resume gives back the space of the image that it uses up.
    const image = this.read.findSnapshot(record.pauseSnapshotId)?.snapshot;
    const freedBytes =
      this.#snapshotsOf(record)?.bytesFreedByRestore(Number(image?.sizeBytes ?? 0)) ?? 0;
    const shortBytes = -this.#diskLeftBytes([...running, record]) - freedBytes;
    if (shortBytes > 0 && this.#snapshotsOf(record)) {
      const reason = ErrorReason.RESOURCES_EXHAUSTED;
      const message = `There is no room for ${name}: the disk must be able to take a pause of every running instance, and is ${Math.ceil(shortBytes / MIB)} MiB short. Free some space; "barista df" shows what takes it.`;
      // A frozen sandbox keeps its guest's deleted files, and its /tmp, on the disk.
      const others = this.standbys.ids().filter((id) => id !== idOf(record));
      if (others.length === 0) throw new BaristaError(reason, message);
      throw new Remediable(reason, message, () => this.standbys.dropAll(others));
    }
  }

  /** Admission does not count frozen sandboxes. They have only the memory and the disk that are left. */
  wantsStandbyDropped(): boolean {
    const running = this.read.instances(HOLDING_STATES);
    return (
      this.standbys.memMib(running) > this.#memoryLeftMib(running) ||
      this.host.isShortOfMemory() ||
      this.#diskLeftBytes(running) < MARGIN_BYTES
    );
  }

  /** Brings the reserve in line with what runs. An instance that is pausing or stopping gets its share. */
  adjustReserve(): Promise<void> {
    return this.room.adjustReserve();
  }

  /** For an operation, which may well succeed without the reserve. The watch on the disk reports a failure. */
  tryAdjustReserve(): Promise<void> {
    return this.adjustReserve().catch(() => {});
  }

  #memoryLeftMib(running: InstanceRecord[]): number {
    const promisedMib = running.reduce((sum, record) => sum + memMibOf(record), 0);
    return Math.floor(this.host.memMib * this.overcommit) - promisedMib;
  }

  #diskLeftBytes(running: InstanceRecord[]): number {
    return this.room.leftBytes(this.#needs(running));
  }

  #needs(running: InstanceRecord[]): Needs {
    const needs = { reserveBytes: 0, spendingBytes: 0 };
    const pausable = running.filter((record) => this.#snapshotsOf(record));
    if (pausable.length > 0) needs.reserveBytes = JOURNAL_RESERVE_MIB * MIB + MARGIN_BYTES;
    for (const record of pausable) {
      const isSpending = SPENDING_STATES.includes(record.instance.state);
      needs[isSpending ? "spendingBytes" : "reserveBytes"] +=
        this.#snapshotsOf(record)?.bytesToPause(record.instance.resources) ?? 0;
    }
    return needs;
  }

  #snapshotsOf({ instance }: InstanceRecord): RuntimeSnapshots | undefined {
    return this.runtimes.find(({ name }) => name === instance.runtime)?.snapshots;
  }

  #resources(memMib: number, diskBytes: number): Resources {
    return create(ResourcesSchema, {
      vcpu: this.host.cpus,
      memMib: BigInt(Math.max(0, memMib)),
      diskMib: BigInt(Math.max(0, Math.floor(diskBytes / MIB))),
    });
  }
}

const memMibOf = ({ instance }: InstanceRecord) => Number(instance.resources.memMib);
