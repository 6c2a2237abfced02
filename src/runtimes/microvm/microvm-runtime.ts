import { create } from "@bufbuild/protobuf";
import { BaristaError } from "../../core/errors.js";
import { prepareSpareServer } from "../../disks/server-process.js";
import {
  ErrorReason,
  RuntimeCapabilitiesSchema,
  type Usage,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { readIfPresent } from "../../host/files.js";
import { run } from "../../host/programs.js";
import { untilAgentListens } from "../connect.js";
import type { Limit } from "../limits.js";
import type { LocalBootInputs } from "../local/local-runtime.js";
import { LOCAL_CAPABILITIES, LocalRuntime } from "../local/local-runtime.js";
import { Paths } from "../local/paths.js";
import { flushGuest, limitsSeenByGuest } from "../own-kernel.js";
import type { ReachAgent, Runtime, Sandbox, Started, StartOptions } from "../runtime.js";
import { type AcceleratorChoice, chooseAccelerator, emulated } from "./accelerator.js";
import { acceleratorOf, addBundle } from "./bundle.js";
import type { Installation } from "./installation.js";
import { Machines, PACKED_IMAGE } from "./machines.js";
import { MEMORY_FILE } from "./memory.js";
import { MicrovmSnapshots } from "./snapshots.js";
import { MicrovmStandby } from "./standby.js";

const PACK_TIMEOUT_MS = 60 * 60_000;

interface MicrovmOptions extends LocalBootInputs {
  installation: Installation;
  /** Whether KVM may be tried. */
  kvm: boolean;
}

/** Runs each instance in a virtual machine of QEMU's. */
export class MicrovmRuntime extends LocalRuntime implements Runtime {
  readonly name = "microvm";
  readonly capabilities;
  readonly snapshots;
  readonly standby;
  readonly #machines: Machines;

  private constructor(
    private readonly options: MicrovmOptions,
    paths: Paths,
    private readonly choice: AcceleratorChoice,
    readonly bundleRef: string,
  ) {
    super(paths, options.room);
    this.#machines = new Machines(paths, options);
    this.snapshots = new MicrovmSnapshots(this.#machines, options.bundles);
    this.standby = new MicrovmStandby(this.#machines);
    this.capabilities = create(RuntimeCapabilitiesSchema, {
      ...LOCAL_CAPABILITIES,
      lazyRestore: true,
      cowFork: true,
      hardwareIsolation: choice.accelerator === "kvm",
    });
  }

  static async open(options: MicrovmOptions): Promise<MicrovmRuntime> {
    const { installation, bundles, guest } = options;
    const paths = new Paths(`vm.${options.nodeId}`, options.instancesDir);
    const choice = options.kvm
      ? await chooseAccelerator({ installation, bundles, paths })
      : emulated("the node was started with --no-kvm");
    const bundleRef = await addBundle(bundles, installation, choice.accelerator, guest);
    prepareSpareServer();
    return new MicrovmRuntime(options, paths, choice, bundleRef);
  }

  async probe(): Promise<string> {
    return `${this.options.installation.description}, ${this.choice.description}`;
  }

  override async create(sandbox: Sandbox, signal: AbortSignal): Promise<void> {
    await super.create(sandbox, signal);
    await this.options.images.packed(
      sandbox.imageDigest,
      PACKED_IMAGE,
      signal,
      (rootfs, path, signal) =>
        run("mkfs.erofs", ["--quiet", path, rootfs], { signal, timeoutMs: PACK_TIMEOUT_MS }),
    );
  }

  async prepare(sandbox: Sandbox, { memory }: StartOptions, signal: AbortSignal): Promise<void> {
    if (memory) {
      this.#checkAccelerator(sandbox);
      // The machine runs in this very file, and loading its devices writes to it.
      await memory.allowChanges(MEMORY_FILE);
    } else if (await this.#machines.isReady(sandbox.instanceId)) return;
    await this.#machines.prepare(sandbox, memory?.folder, signal);
  }

  async go(sandbox: Sandbox, { memory }: StartOptions, signal: AbortSignal): Promise<Started> {
    await this.#machines.go(sandbox.instanceId);
    if (memory) await this.#machines.connections.afterRestore(sandbox, memory.folder);
    else await this.#awaitAgent(sandbox, signal);
    return { sharesMemory: this.#machines.isCopyOnWrite(sandbox.instanceId) };
  }

  flush(
    { instanceId }: Sandbox,
    agent: ReachAgent,
    before: "save" | "release",
    signal: AbortSignal,
  ) {
    return flushGuest(agent, before, signal, () => this.paths.servedDisk(instanceId).isStuck());
  }

  limitsReached(_: Sandbox, agent: ReachAgent): Promise<Limit[]> {
    return limitsSeenByGuest(agent);
  }

  release(instanceId: string): Promise<void> {
    return this.#machines.release(instanceId);
  }

  async destroy(instanceId: string): Promise<void> {
    await this.release(instanceId);
    await this.paths.disk(instanceId).remove();
  }

  /** The cgroup takes the guest's memory for a cached file, so what QEMU has mapped counts instead. */
  override async usage(instanceId: string): Promise<Usage> {
    const usage = await super.usage(instanceId);
    if (!(await this.isAlive(instanceId))) return usage;
    const qemu = await this.paths.runDir(instanceId).pid("sandbox");
    const status = (await readIfPresent(`/proc/${qemu}/status`)) ?? "";
    return { ...usage, memoryBytes: BigInt(/^VmRSS:\s*(\d+)/m.exec(status)?.[1] ?? 0) << 10n };
  }

  /** KVM may work again after a restart, so the error is one that keeps the memory. */
  #checkAccelerator({ bundleRef }: Sandbox): void {
    const { accelerator, description } = this.choice;
    if (accelerator === "kvm" || acceleratorOf(this.options.bundles.path(bundleRef)) !== "kvm")
      return;
    const message = `The memory was saved on KVM, and guests are now ${description}. Restart the node to try KVM again.`;
    throw new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
  }

  async #awaitAgent(sandbox: Sandbox, signal: AbortSignal): Promise<void> {
    const { instanceId, address, bootstrap } = sandbox;
    const addressWhileUp = async () => ((await this.isAlive(instanceId)) ? address : undefined);
    if (await untilAgentListens(addressWhileUp, bootstrap.port, signal)) return;
    const output = await this.#machines.jail(sandbox).lastOutput();
    throw new Error(`The guest did not boot. The last that it printed was:\n${output}`);
  }
}
