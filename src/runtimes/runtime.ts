import type { Duplex } from "node:stream";
import type { Bootstrap } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import type { Resources, RuntimeCapabilities } from "../gen/barista/node/v1alpha1/node_pb.js";

/** All that a runtime is told about an instance. */
export interface Sandbox {
  instanceId: string;
  imageDigest: string;
  resources: Resources;
  /** The guest's address on the node's network. */
  address: string;
  /** The bundle that the guest was, or is to be, booted from. */
  bundleRef: string;
  bootstrap: Bootstrap;
}

/**
 * Contract B: what the node asks of a substrate.
 *
 * An instance has a **disk** from `create` until `destroy`. It has a **sandbox**, its processes and
 * all that they hold, from `boot` or `restore` until `release`. A sandbox does not depend on the
 * node's process, and the next node finds it as it was left.
 *
 * A pause is `save` and then `release`, or `thaw` if anything went wrong in between.
 *
 * The node may die at any point and then repeat its last call, so every method is safe to call
 * twice. Every method ends within a deadline of its own. Removing what is already gone succeeds.
 */
export interface Runtime {
  readonly name: string;
  readonly capabilities: RuntimeCapabilities;
  /** The bundle that a cold boot takes. */
  readonly bundleRef: string;

  /** Says what an operator should know about the substrate. It throws if that cannot be used. */
  probe(): Promise<string>;

  /** Makes the instance's empty disk, unless it has one. */
  create(sandbox: Sandbox, signal: AbortSignal): Promise<void>;

  /** Starts the guest agent on the instance's disk, unless a sandbox is already running. */
  boot(sandbox: Sandbox, signal: AbortSignal): Promise<void>;

  /** Whether the instance has a live sandbox, frozen or not. It throws if it cannot tell. */
  isAlive(instanceId: string): Promise<boolean>;

  /** Opens a byte stream to the guest agent's port. */
  connect(sandbox: Sandbox, signal: AbortSignal): Promise<Duplex>;

  /**
   * Freezes the sandbox, writes its memory into the empty folder, checks that this can be restored,
   * and makes the disk durable. The sandbox is left frozen, also on failure.
   */
  save(sandbox: Sandbox, folder: string, signal: AbortSignal): Promise<void>;

  /** Lets a sandbox go on, if it is frozen. */
  thaw(sandbox: Sandbox): Promise<void>;

  /**
   * Runs the memory in the folder on the instance's disk, and so uses it up: USED_MARK in the
   * folder is durable before the guest's first instruction, and absent after a failure that came
   * before it. A second call adopts the sandbox of the first, or throws SNAPSHOT_INVALIDATED.
   */
  restore(sandbox: Sandbox, folder: string, signal: AbortSignal): Promise<void>;

  /** Ends the sandbox at once. When this returns the disk is durable and nothing else is held. */
  release(instanceId: string): Promise<void>;

  /** Releases the sandbox and deletes the disk. */
  destroy(instanceId: string): Promise<void>;
}
