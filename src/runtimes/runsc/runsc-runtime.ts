import { create } from "@bufbuild/protobuf";
import { prepareSpareServer } from "../../disks/server-process.js";
import { RuntimeCapabilitiesSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Limit } from "../limits.js";
import type { LocalBootInputs } from "../local/local-runtime.js";
import { LOCAL_CAPABILITIES, LocalRuntime } from "../local/local-runtime.js";
import { Paths } from "../local/paths.js";
import type { Runtime, Sandbox, Started, StartOptions } from "../runtime.js";
import type { RunscBinary } from "./binary.js";
import { addBundle } from "./bundle.js";
import { Guards, needsGuards } from "./legacy/guards.js";
import { limitsReached } from "./limits.js";
import { reviewLoan } from "./memory-loan.js";
import { RunscSandboxes } from "./sandboxes.js";
import { RunscSnapshots } from "./snapshots.js";
import { RunscStandby } from "./standby.js";

interface RunscOptions extends LocalBootInputs {
  binary: RunscBinary;
}

/** Runs instances under gVisor. */
export class RunscRuntime extends LocalRuntime implements Runtime {
  readonly name = "runsc";
  readonly capabilities;
  readonly snapshots;
  readonly standby;
  readonly #sandboxes: RunscSandboxes;
  readonly #guards: Guards;

  private constructor(
    private readonly options: RunscOptions,
    readonly bundleRef: string,
  ) {
    super(new Paths(options.nodeId, options.instancesDir), options.room);
    this.#sandboxes = new RunscSandboxes(this.paths, options);
    this.#guards = new Guards(options.network);
    this.snapshots = new RunscSnapshots(this.#sandboxes, options, this.#guards);
    this.standby = new RunscStandby(this.paths, this.#sandboxes.connections);
    this.capabilities = create(RuntimeCapabilitiesSchema, {
      ...LOCAL_CAPABILITIES,
      fullCopyFork: true,
      mounts: true,
      commit: true,
      liveResize: true,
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
    // A later sweep tries again, and reports a failure.
    await runtime.tidy().catch(() => {});
    prepareSpareServer();
    return runtime;
  }

  async probe(): Promise<string> {
    const { version, release } = this.options.binary;
    return `gVisor ${version}${needsGuards(release) ? ", an old release that runs with guards" : ""}`;
  }

  async prepare(sandbox: Sandbox, { memory }: StartOptions, signal: AbortSignal): Promise<void> {
    if (!memory && (await this.#sandboxes.isRunning(sandbox.instanceId))) return;
    const image = memory && (await this.snapshots.planLoad(sandbox, memory.folder));
    const mounts = this.#sandboxes.mountsOf(sandbox);
    if (memory) await mounts?.awaitTurn(memory.folder);
    await this.#sandboxes.prepare(sandbox, image, signal).catch(async (error) => {
      await mounts?.abandon();
      throw error;
    });
  }

  async go(sandbox: Sandbox, { memory }: StartOptions, signal: AbortSignal): Promise<Started> {
    const mounts = this.#sandboxes.mountsOf(sandbox);
    try {
      await this.#sandboxes.go(sandbox.instanceId, signal);
      if (memory) await this.#sandboxes.connections.afterRestore(sandbox, memory.folder);
    } catch (error) {
      await mounts?.abandon();
      throw error;
    }
    return { hostEntropyAndClock: true, ...(await mounts?.outcome()) };
  }

  release(instanceId: string): Promise<void> {
    return this.#sandboxes.release(instanceId);
  }

  async destroy(instanceId: string): Promise<void> {
    await this.#sandboxes.release(instanceId, "fail");
    await this.paths.disk(instanceId).remove();
  }

  tidy(): Promise<void> {
    return this.#sandboxes.spares.tidy();
  }

  override close(): Promise<void> {
    return this.#sandboxes.spares.close();
  }

  limitsReached(sandbox: Sandbox): Promise<Limit[]> {
    return limitsReached(sandbox, this.paths);
  }

  reviewMemoryLoan(sandbox: Sandbox): Promise<number> {
    return reviewLoan(sandbox, this.paths);
  }
}
