import type { Duplex } from "node:stream";
import { create } from "@bufbuild/protobuf";
import type { BundleFiles } from "../../bundles/index.js";
import { prepareSpareServer } from "../../disks/server-process.js";
import { RuntimeCapabilitiesSchema, type Usage } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../../host/files.js";
import { askAgent, connectToAgent } from "../connect.js";
import type { Limit } from "../limits.js";
import type { Materials } from "../local/materials.js";
import { Places } from "../local/places.js";
import type { Holding, Runtime, Sandbox, Started, StartOptions } from "../runtime.js";
import type { RunscBinary } from "./binary.js";
import { addBundle } from "./bundle.js";
import { Guards, needsGuards } from "./legacy/guards.js";
import { limitsReached } from "./limits.js";
import { reviewLoan } from "./memory-loan.js";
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
  readonly askAgent = askAgent;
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
      fullCopyFork: true,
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
    prepareSpareServer();
    return runtime;
  }

  /** Its one table goes with the node's network. */
  async close(): Promise<void> {}

  async probe(): Promise<string> {
    const { version, release } = this.options.binary;
    return `gVisor ${version}${needsGuards(release) ? ", an old release that runs with guards" : ""}`;
  }

  create(sandbox: Sandbox, signal: AbortSignal): Promise<void> {
    return this.#places.disk(sandbox.instanceId).ensure(sandbox, signal);
  }

  async prepare(sandbox: Sandbox, { memory }: StartOptions, signal: AbortSignal): Promise<void> {
    if (!memory && (await this.#sandboxes.isRunning(sandbox.instanceId))) return;
    const image = memory && (await this.snapshots.planLoad(sandbox, memory.folder));
    await this.#sandboxes.prepare(sandbox, image, signal);
  }

  async go(sandbox: Sandbox, { memory }: StartOptions, signal: AbortSignal): Promise<Started> {
    await this.#sandboxes.go(sandbox.instanceId, signal);
    if (memory) await this.#sandboxes.connections.afterRestore(sandbox, memory.folder);
    return {};
  }

  isAlive(instanceId: string): Promise<boolean> {
    return this.#places.isAlive(instanceId);
  }

  connect(sandbox: Sandbox, signal: AbortSignal): Promise<Duplex> {
    return connectToAgent(sandbox, signal);
  }

  release(instanceId: string): Promise<void> {
    return this.#sandboxes.release(instanceId);
  }

  async destroy(instanceId: string): Promise<void> {
    await this.#sandboxes.release(instanceId, "fail");
    await remove(this.#places.folder(instanceId));
  }

  list(): Promise<Holding[]> {
    return this.#places.list();
  }

  usage(instanceId: string): Promise<Usage> {
    return this.#places.usage(instanceId);
  }

  limitsReached(sandbox: Sandbox): Promise<Limit[]> {
    return limitsReached(sandbox, this.#places);
  }

  reviewMemoryLoan(sandbox: Sandbox): Promise<number> {
    return reviewLoan(sandbox, this.#places);
  }
}
