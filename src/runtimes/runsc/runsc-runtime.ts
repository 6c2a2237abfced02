import { once } from "node:events";
import { existsSync } from "node:fs";
import { connect } from "node:net";
import type { Duplex } from "node:stream";
import { create } from "@bufbuild/protobuf";
import type { BundleFiles } from "../../bundles/index.js";
import { BaristaError } from "../../core/errors.js";
import {
  ErrorReason,
  RuntimeCapabilitiesSchema,
  type Usage,
  UsageSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../../host/files.js";
import { sizeOf } from "../../host/space.js";
import type { Limit } from "../limits.js";
import type { Holding, Runtime, Sandbox } from "../runtime.js";
import type { RunscBinary } from "./binary.js";
import { addBundle } from "./bundle.js";
import { createDisk } from "./disk.js";
import { Guards, needsGuards } from "./legacy/guards.js";
import { limitsReached } from "./limits.js";
import { Places } from "./places.js";
import type { Materials } from "./prepare.js";
import { RunscSandboxes } from "./sandboxes.js";
import { RunscSnapshots } from "./snapshots.js";

export interface RunscOptions extends Materials {
  nodeId: string;
  binary: RunscBinary;
  /** The guest's half of the bundle. */
  guest: BundleFiles;
  /** Holds a folder for each instance. */
  instancesDir: string;
}

/** Runs instances under gVisor. */
export class RunscRuntime implements Runtime {
  readonly name = "runsc";
  readonly capabilities;
  readonly snapshots;
  readonly #places: Places;
  readonly #sandboxes: RunscSandboxes;
  readonly #guards: Guards;

  private constructor(
    private readonly options: RunscOptions,
    readonly bundleRef: string,
  ) {
    this.#places = new Places(options.nodeId, options.instancesDir);
    this.#sandboxes = new RunscSandboxes(this.#places, options);
    this.#guards = new Guards(options.network);
    this.snapshots = new RunscSnapshots(this.#sandboxes, options.bundles, this.#guards);
    this.capabilities = create(RuntimeCapabilitiesSchema, {
      memorySnapshot: true,
      diskSnapshot: true,
      liveCheckpoint: true,
      guestAgent: true,
      nodeNetwork: true,
      diskQuota: true,
      lazyRestore: options.binary.backgroundRestore,
    });
  }

  static async open(options: RunscOptions): Promise<RunscRuntime> {
    const runtime = new RunscRuntime(
      options,
      await addBundle(options.bundles, options.guest, options.binary),
    );
    // Whatever the current runsc is, an instance may have been booted by an older one.
    await runtime.#guards.handshakes.watch();
    return runtime;
  }

  /** Its one table goes with the node's network. */
  async close(): Promise<void> {}

  async probe(): Promise<string> {
    const { version, release } = this.options.binary;
    return `gVisor ${version}${needsGuards(release) ? ", an old release that runs with guards" : ""}`;
  }

  async create({ instanceId, resources, bundleRef }: Sandbox, signal: AbortSignal): Promise<void> {
    const disk = this.#places.disk(instanceId);
    if (existsSync(disk)) return;
    // Only an instance that was never booted has no bundle, and so nothing on its disk to lose.
    if (bundleRef === "") return createDisk(disk, resources.diskMib, signal);
    const message = `The instance's disk, ${disk}, is missing. Put it back, or destroy the instance.`;
    throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
  }

  async boot(sandbox: Sandbox, signal: AbortSignal): Promise<void> {
    if (await this.#sandboxes.adopt(sandbox.instanceId)) return;
    await this.#sandboxes.launch(sandbox, undefined, signal);
  }

  isAlive(instanceId: string): Promise<boolean> {
    return this.#sandboxes.isAlive(instanceId);
  }

  async connect({ address, bootstrap }: Sandbox, signal: AbortSignal): Promise<Duplex> {
    const socket = connect({ host: address, port: bootstrap.port, noDelay: true });
    await once(socket, "connect", { signal }).catch((error) => {
      socket.destroy();
      throw error;
    });
    return socket;
  }

  release(instanceId: string): Promise<void> {
    return this.#sandboxes.release(instanceId);
  }

  async destroy(instanceId: string): Promise<void> {
    await this.release(instanceId);
    await remove(this.#places.folder(instanceId));
  }

  list(): Promise<Holding[]> {
    return this.#places.list();
  }

  async usage(instanceId: string): Promise<Usage> {
    const disk = await sizeOf(this.#places.disk(instanceId));
    return create(UsageSchema, { ...(await this.#places.cgroup(instanceId).usage()), disk });
  }

  limitsReached(sandbox: Sandbox): Promise<Limit[]> {
    return limitsReached(sandbox, this.#places);
  }
}
