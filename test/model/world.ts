// All that outlives a node: disks, sandboxes, snapshot folders and the journal's database.
//
// The fault model. A node must survive any mix of these:
// - Every call to a runtime, a guest, a store or the journal takes a random time, now and then
//   seconds. Its effect is atomic, and falls anywhere in that time.
// - A call fails, before its effect or after it. A journal write fails only before.
// - For a while the substrate is down, the disk is full, the journal takes no writes, or the host
//   is short of memory.
// - The node dies between any two effects. Sandboxes run on.
// - The power is cut. The node and all sandboxes die, a disk that was not synced changes, a folder
//   that was not sealed loses its files, and one that was removed may be back. The host may return
//   with another processor.
// - A workload exits, a sandbox is killed, or a hook fails.
// - A memory image is damaged, in a way that a quick check finds or that only a thorough one does.
//
// These are outside the model: a runtime that breaks its contract, an effect that lands after its
// node has died, and damage to a disk or to the journal.

import { BaristaError } from "../../src/core/errors.js";
import { ErrorReason } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { SimulatedClock } from "./clock.js";
import { Random } from "./random.js";

/** What a guest has in memory. */
export interface Memory {
  bundleRef: string;
  /** The token that its agent asks for. */
  token: string;
  /** False in a sandbox that only serves a stopped instance's files. */
  hasWorkload: boolean;
  /** The pre-snapshot hook has run, and no post-restore hook has been tried since. */
  isQuiesced: boolean;
  exitCode?: number;
}

export interface Image {
  memory: Memory;
  /** The only content of a disk that this memory may meet. */
  diskContent: number;
  cpuClass: string;
  damage?: "plain" | "subtle";
}

/** What a runtime holds for one instance. */
export interface Machine {
  runtime: string;
  /** Stands for all that is on the disk. A workload that runs makes it a new number. */
  diskContent: number;
  isSynced: boolean;
  sandbox?: { memory: Memory; isFrozen: boolean };
  /** The sandbox was kept by a pause, and has not been told to wake. It may have died. */
  isInStandby?: boolean;
  /** A sandbox that waits for `go`, with the folder of its memory unless it is to boot. */
  prepared?: { path?: string };
  /** A sandbox has been made, and not released since. It may have died. */
  needsRelease: boolean;
  /** The newest image of the memory that goes with the disk. */
  image?: Image;
  /** Why the memory that goes with the disk may be lost. Without one, it must not be. */
  lossCause?: string;
  /** Whether the latest sandbox began with a boot, as opposed to a restore. */
  wasBooted: boolean;
  /** No memory is owed before the node has said that the instance runs on its latest boot. */
  isOwed: boolean;
}

/** One part of a snapshot. */
export interface Folder {
  image?: Image;
  diskContent?: number;
  isSealed: boolean;
  isUsed?: boolean;
  /** A thorough check has found damage here. */
  isDoubted?: boolean;
}

export type Outage = "substrate" | "disk" | "journal" | "memory";

export interface CallOptions {
  signal?: AbortSignal;
  /** The outages that make the call fail. */
  needs?: (keyof typeof OUTAGE_ERRORS)[];
  /** The call cannot fail once it has had its effect. */
  isExact?: boolean;
}

export class World {
  readonly random: Random;
  readonly clock = new SimulatedClock();
  readonly machines = new Map<string, Machine>();
  /** By "SNAPSHOT_ID/PART". */
  readonly folders = new Map<string, Folder>();
  /** Folders whose removal a power cut may undo. */
  readonly removedFolders = new Map<string, Folder>();
  /** The digests in the image store. */
  readonly images = new Set<string>();
  readonly capsules = new Map<string, { diskContent?: number; image?: Image }>();
  readonly volumes = new Set<string>();
  /** The host ports that the firewall opens to each address. */
  openings = new Map<string, number[]>();
  readonly outages = new Set<Outage>();
  /** Woken whenever a sandbox or its workload ends. */
  readonly waiters = new Set<() => void>();
  cpuClass = "cpu-0";
  bundleRef = "bundle-0";
  faultRate = 0;
  slowRate = 0;
  /** How often a ready command passes. */
  readyRate = 0.9;
  /** The calls with these names fail before their effect. */
  broken: RegExp | undefined;

  readonly trace: string[] = [];
  violation: string | undefined;
  readonly #beganMs = this.clock.now();
  #serial = 0;

  constructor(
    seed: number,
    /** How often each case has been reached, in all histories. */
    private readonly reached: Map<string, number>,
  ) {
    this.random = new Random(seed);
  }

  next(): number {
    return ++this.#serial;
  }

  note(line: string): void {
    if (!this.violation) this.trace.push(`${this.clock.now() - this.#beganMs} ms: ${line}`);
  }

  reach(name: string): void {
    this.reached.set(name, (this.reached.get(name) ?? 0) + 1);
  }

  /** Notes a broken invariant. It does not throw, because the node would catch that. */
  demand(holds: unknown, violation: string): void {
    if (!holds) this.violation ??= violation;
  }

  wake(): void {
    for (const waiter of [...this.waiters]) waiter();
  }

  /** Makes one call of the node to the world, with the delays and the faults of the model. */
  async call<T>(name: string, effect: () => T, options: CallOptions = {}): Promise<T> {
    const { random, clock } = this;
    await clock.sleep(this.#latencyMs());
    options.signal?.throwIfAborted();
    const outage = options.needs?.find((needed) => this.outages.has(needed));
    if (outage) throw this.#failure(name, `in an outage of the ${outage}`, OUTAGE_ERRORS[outage]());
    if (this.broken?.test(name) || random.chance(this.faultRate))
      throw this.#failure(name, "before its effect");
    this.note(name);
    const result = effect();
    if (random.chance(0.5)) await clock.sleep(this.#latencyMs());
    if (options.isExact || !random.chance(this.faultRate)) return result;
    throw this.#failure(name, "after its effect");
  }

  #latencyMs(): number {
    return this.random.below(this.random.chance(this.slowRate) ? 2000 : 4);
  }

  #failure(name: string, when: string, error = new Error("A simulated fault.")): Error {
    this.note(`${name} FAILS ${when}`);
    this.reach(`a call fails ${when}`);
    return error;
  }
}

const OUTAGE_ERRORS = {
  substrate: () => new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, "The substrate is down."),
  disk: () => new Error("no space left on device"),
  journal: () => new Error("database or disk is full"),
};
