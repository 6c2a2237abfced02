import type { Duplex } from "node:stream";
import type { GuestClient } from "../channel/guest-channel.js";
import type { Tidying } from "../disks/tidy.js";
import type { Bootstrap } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import type {
  Resources,
  RuntimeCapabilities,
  Usage,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Mount } from "../gen/barista/node/v1alpha1/volumes_pb.js";
import type { DiskFiles } from "../images/apply-changes.js";
import type { Limit } from "./limits.js";

/** All that a runtime is told about an instance. */
export interface Sandbox {
  instanceId: string;
  /** Where the image came from. Only the digest says what it is. */
  imageName: string;
  imageDigest: string;
  resources: Resources;
  /** What its memory was booted with. The instance may have grown since. */
  bootResources: Resources;
  /** Its volumes are this project's. */
  project: string;
  /** It has any only if the runtime claims `mounts`. */
  mounts: Mount[];
  /** The instance's address on the node's network. */
  address: string;
  /** The address that the guest knows as its own, which the network translates. */
  guestAddress: string;
  /** The bundle that the guest was, or is to be, booted from. */
  bundleRef: string;
  bootstrap: Bootstrap;
}

/** What a sandbox starts from, besides the instance's disk. */
export interface StartOptions {
  /** Unset for a cold boot. */
  memory?: SavedMemory;
}

/**
 * Memory that a `save` wrote. If the runtime claims a way to fork, it may come from another instance
 * with the same `guestAddress`. A file that another snapshot shares must not be written to.
 */
export interface SavedMemory {
  folder: string;
  /** Voids the checksum of a file in the folder. `prepare` awaits it before it may change that file. */
  allowChanges(file: string): Promise<void>;
}

export interface Started {
  /** How the start falls short of what was asked, if it does. */
  shortfall?: string;
  /**
   * Empty files that stand in for those which have gone from a mount while a process held them. The guest
   * deletes the paths, in their order, and `clear` must then follow.
   */
  standIns?: { paths: Uint8Array[]; clear(): Promise<void> };
  /** Whether the sandbox shares its memory with a snapshot, copy-on-write. */
  sharesMemory?: boolean;
  /** Whether the guest takes its random numbers and its clock from the host, so that a restore leaves them right. */
  hostEntropyAndClock?: boolean;
}

/** Gives the client of a sandbox's guest agent. A runtime that does not call it causes no connection. */
export type ReachAgent = () => Pick<GuestClient, "syncDisk" | "readLimits">;

/**
 * Contract B: what the node asks of a substrate.
 *
 * An instance has a **disk** from `create` until `destroy`. It has a **sandbox**, its processes and
 * all that they hold, from `prepare` until `release`. A sandbox does not depend on the
 * node's process, and the next node finds it as it was left.
 *
 * The node may die at any point and then repeat its last call, so every method is safe to call
 * twice. Every method ends within a deadline of its own. Removing what is already gone succeeds.
 * While the substrate is down, methods throw SUBSTRATE_UNAVAILABLE; none guesses. A runtime sees
 * and touches only what belongs to its own node.
 */
export interface Runtime {
  readonly name: string;
  readonly capabilities: RuntimeCapabilities;
  /** Its substrate keeps the bootstrap of the first boot, so no later one can leave the workload out. */
  readonly alwaysStartsWorkload?: boolean;
  /** Whether it is never a default, and so gets only the instances that ask for it by name. */
  readonly needsNaming?: boolean;
  /** No instance has named it yet, so it holds nothing and its substrate is not to be asked. */
  readonly isDormant?: boolean;
  /** The bundle that a cold boot takes. */
  readonly bundleRef: string;
  /** Present exactly if the runtime claims `memorySnapshot`. */
  readonly snapshots?: RuntimeSnapshots;
  /** Present exactly if the runtime claims `standby`. */
  readonly standby?: RuntimeStandby;

  /** Says what an operator should know about the substrate. It throws if that cannot be used. */
  probe(): Promise<string>;

  /** Makes the instance's empty disk, unless it has one. It throws if one that was booted is gone. */
  create(sandbox: Sandbox, signal: AbortSignal): Promise<void>;

  /**
   * Present exactly if the runtime claims `resize`. Brings the disk of an instance that has no sandbox up to
   * its size. `prepare` does so too, before a cold boot and with `liveResize` also before a restore.
   */
  growDisk?(sandbox: Sandbox, signal: AbortSignal): Promise<void>;

  /**
   * Does all that a start needs short of the guest's first instruction, and leaves the memory usable.
   * A restore replaces any sandbox that the instance has. A cold boot keeps one that is running.
   * A prepared sandbox never runs by itself, even if its node dies. `release` ends it.
   */
  prepare(sandbox: Sandbox, options: StartOptions, signal: AbortSignal): Promise<void>;

  /**
   * Runs the sandbox that was prepared with these options, or adopts it if an earlier call has done so.
   * It throws if there is none. This uses the memory up, so the node marks that durably first.
   * After a failure the caller must `release`, unless the sandbox is alive.
   */
  go(sandbox: Sandbox, options: StartOptions, signal: AbortSignal): Promise<Started>;

  /** Whether the instance has a live sandbox, frozen or not. It throws if it cannot tell. */
  isAlive(instanceId: string): Promise<boolean>;

  /** Opens a byte stream to the guest agent's port. */
  connect(sandbox: Sandbox, signal: AbortSignal): Promise<Duplex>;

  /** Sends a datagram to the guest agent's port, and waits briefly for one in return. */
  askAgent?(sandbox: Sandbox, question: Uint8Array): Promise<Uint8Array>;

  /**
   * Gets the writes that are cached inside the guest onto its disk, and returns how that falls short.
   * Before a save it also holds the workload, until the restore duties. Before a release it throws
   * RESOURCES_EXHAUSTED if the host has no room for the writes, since they would be lost.
   */
  flush?(
    sandbox: Sandbox,
    agent: ReachAgent,
    before: "save" | "release",
    signal: AbortSignal,
  ): Promise<string | undefined>;

  /** Kills a sandbox that has been saved, and leaves all that takes time to `release`. */
  kill?(instanceId: string): Promise<void>;

  /** Ends the sandbox at once. When this returns the disk is durable and nothing else is held. */
  release(instanceId: string): Promise<void>;

  /** Releases the sandbox and deletes the disk. */
  destroy(instanceId: string): Promise<void>;

  /** Every instance for which the runtime holds anything at all. */
  list(): Promise<Holding[]>;

  usage(instanceId: string): Promise<Usage>;

  /** The sandbox's part of `usage`, where asking is cheap and still works after the sandbox was killed. */
  cpuSeconds?(instanceId: string): Promise<number>;

  /**
   * The limits that the sandbox is at, or has run into, the gravest first. Until `release` this also
   * tells what ended a dead one, whether or not a node was running then.
   */
  limitsReached(sandbox: Sandbox, agent: ReachAgent): Promise<Limit[]>;

  /**
   * For a substrate on which a sandbox stalls at its memory limit. Raises the limit for as long as the
   * sandbox needs that to run, and returns how many bytes the guest must free.
   */
  reviewMemoryLoan?(sandbox: Sandbox): Promise<number>;

  /** Removes what the substrate keeps for snapshots whose folders are gone, and other leftovers. */
  tidy?(): Promise<void>;

  /** The node is stopping. Sandboxes run on; what only they need goes if there are none. */
  close(hasSandboxes: boolean): Promise<void>;
}

export interface Holding {
  instanceId: string;
  /** Whether there is anything for `release` to do. */
  hasSandbox: boolean;
}

/** After a save for a `pause` the sandbox is released or kept in standby. After a `copy` it runs on. */
export type SavePurpose = "pause" | "copy";

export interface Thawed {
  /** Whether the guest's clock stood still, or `flush` holds its workload. */
  needsRestoreDuties: boolean;
}

/**
 * What a runtime that can keep memory adds. A pause is `flush`, `save` and `release`, or `thaw` if
 * anything went wrong in between. A checkpoint is `flush`, `save`, `copyDisk` and `thaw`.
 *
 * The folders belong to the node, which syncs, checks, copies and removes them.
 */
export interface RuntimeSnapshots {
  /** Whether memory that was saved under this bundle can still be restored. */
  hasBundle(bundleRef: string): boolean;

  /** The most that a pause of an instance of this size adds to the node's disk. */
  bytesToPause(resources: Resources): number;

  /** How much of the node's disk comes free when saved memory of this size is used up. */
  bytesFreedByRestore(savedBytes: number): number;

  /** About how much room a copy of the disk needs now, with the memory if there is a sandbox. */
  bytesToCopy(sandbox: Sandbox): Promise<number>;

  /**
   * Freezes the sandbox, writes its memory into the empty folder, checks that this can be restored,
   * and makes the disk durable. The sandbox is left frozen, also on failure.
   */
  save(sandbox: Sandbox, folder: string, purpose: SavePurpose, signal: AbortSignal): Promise<void>;

  /** Whether the sandbox's connections live through a save and a thaw. */
  keepsConnections(sandbox: Sandbox): Promise<boolean>;

  /** Lets a sandbox go on, if it is frozen. */
  thaw(sandbox: Sandbox): Promise<Thawed>;

  /**
   * Whether it is certain that the guest of the latest restore or standby has not run, and will not
   * without a new `go` or `wake`. The node then takes its mark away, so that a crash or a failure around
   * those calls costs no memory.
   * After `release` the runtime may no longer know.
   */
  neverRan(instanceId: string): Promise<boolean>;

  /** Copies the disk of an instance that is frozen, or has no sandbox, into the empty folder. */
  copyDisk(instanceId: string, folder: string, signal: AbortSignal): Promise<void>;

  /** Moves the disk in the folder into the place of any that the instance has, atomically and durably. */
  takeDisk(instanceId: string, folder: string): Promise<void>;

  /**
   * Present exactly if the runtime claims `commit`. Shows `work` the files of the disk in the folder, over the
   * image's. It adds to the folder, which must be a working copy.
   */
  readDisk?<T>(folder: string, rootfs: string, work: (files: DiskFiles) => Promise<T>): Promise<T>;

  /** Gives back the room that copies have left the disk holding. It may run beside any other call. */
  tidyDisk?(instanceId: string, tidying: Tidying): Promise<void>;
}

/**
 * What a runtime adds that can keep the frozen sandbox of a pause. `folder` has the pause's memory.
 * Meanwhile `copyDisk` works, and `prepare` and `release` end the sandbox and leave that memory usable.
 */
export interface RuntimeStandby {
  /** Follows the `save`. It cuts the guest's connections as any pause does, and throws if there is no sandbox. */
  keep(sandbox: Sandbox, folder: string): Promise<void>;

  /** Whether the sandbox could still be woken. */
  isIntact(sandbox: Sandbox, folder: string): Promise<boolean>;

  /**
   * Lets the sandbox go on, or throws. This uses the saved memory up, so the node marks that durably
   * first. After a failure or a crash, `neverRan` and `thaw` apply.
   */
  wake(sandbox: Sandbox, folder: string, signal: AbortSignal): Promise<Thawed>;
}
