import { existsSync } from "node:fs";
import type { Duplex } from "node:stream";
import { connect } from "node:tls";
import { create } from "@bufbuild/protobuf";
import { z } from "zod";
import { mutualTls } from "../../core/mutual-tls.js";
import { opened } from "../../core/opened.js";
import { required } from "../../core/required.js";
import {
  RuntimeCapabilitiesSchema,
  type Usage,
  UsageSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../../host/files.js";
import type { SnapshotStore } from "../../snapshots/snapshot-store.js";
import type { BootInputs } from "../boot-inputs.js";
import type { Limit } from "../limits.js";
import { flushGuest, limitsSeenByGuest } from "../own-kernel.js";
import type { Holding, ReachAgent, Runtime, Sandbox, Started, StartOptions } from "../runtime.js";
import { Api, path } from "./api.js";
import { boot, prepareBoot, removeVm } from "./boot.js";
import { mintIdentities, nameOf } from "./certificates.js";
import type { Components } from "./components.js";
import { Copies } from "./copies.js";
import { Images } from "./images.js";
import { INSTANCE_TAG, Owner } from "./owner.js";
import { Records } from "./records.js";
import { checkCanRunVms, describeServer } from "./server.js";
import type { Settings } from "./settings.js";
import { checkRestorable, HypemanSnapshots, wake } from "./snapshots.js";
import { isInStandby, isUp, Vms } from "./vms.js";
import { Volumes } from "./volumes.js";

const statsSchema = z.object({ memory_rss_bytes: z.int(), cpu_seconds: z.number() });

interface HypemanOptions extends BootInputs {
  settings: Settings;
  snapshots: SnapshotStore;
  /** Holds a folder for each instance. */
  instancesDir: string;
  /** A folder of the runtime's own, for what it is about to upload. */
  scratchDir: string;
}

/** Runs each instance in a VM of a hypeman daemon's. It is offered even while that is down. */
export class HypemanRuntime implements Runtime {
  readonly name = "hypeman";
  readonly alwaysStartsWorkload = true;
  readonly capabilities;
  readonly snapshots;
  readonly #components: Components;
  readonly #images: Images;

  private constructor(
    private readonly options: HypemanOptions,
    readonly bundleRef: string,
  ) {
    const { settings, bundles, scratchDir } = options;
    const owner = new Owner(new Api(settings), options.nodeId);
    const records = new Records(options.instancesDir);
    const [vms, volumes] = [new Vms(owner, records), new Volumes(owner, scratchDir)];
    this.#components = {
      owner,
      records,
      vms,
      volumes,
      bundles,
      copies: new Copies(owner, records),
    };
    this.#images = new Images(owner, options.images, scratchDir);
    // Apple's framework saves a machine only on Apple's own processors.
    const memorySnapshot = settings.hypervisor !== "vz" || process.arch === "arm64";
    this.snapshots = memorySnapshot ? new HypemanSnapshots(this.#components) : undefined;
    this.capabilities = create(RuntimeCapabilitiesSchema, {
      memorySnapshot,
      diskSnapshot: true,
      guestAgent: true,
      diskQuota: true,
      hardwareIsolation: true,
    });
  }

  static async open(options: HypemanOptions): Promise<HypemanRuntime> {
    await remove(options.scratchDir);
    const traits = { format: 1, hypervisor: options.settings.hypervisor };
    const files = { ...options.guest, "hypeman.json": Buffer.from(JSON.stringify(traits)) };
    return new HypemanRuntime(options, await options.bundles.add(files));
  }

  async close(): Promise<void> {}

  probe(): Promise<string> {
    return describeServer(this.#components.owner.api);
  }

  /** The daemon boots a VM as it makes it, so the VM and its disk wait for the first boot. */
  async create(sandbox: Sandbox, signal: AbortSignal): Promise<void> {
    const { owner, records } = this.#components;
    const { instanceId, bundleRef } = sandbox;
    const record = await (bundleRef ? records.get(instanceId) : records.find(instanceId));
    if (!record?.vmId) await checkCanRunVms(owner.api);
    const image = await this.#images.ensure(sandbox, record?.image, signal);
    if (record) return records.change(instanceId, { image });
    await records.add(instanceId, { image, identities: await mintIdentities(instanceId) });
  }

  prepare({ instanceId }: Sandbox, { memory }: StartOptions, signal: AbortSignal): Promise<void> {
    return memory
      ? checkRestorable(this.#components, instanceId, memory.folder, signal)
      : prepareBoot(this.#components, instanceId, signal);
  }

  async go(sandbox: Sandbox, { memory }: StartOptions, signal: AbortSignal): Promise<Started> {
    if (memory) return wake(this.#components, sandbox.instanceId).then(() => ({}));
    const image = await this.options.images.get(sandbox.imageDigest);
    const { env } = required(image, "the instance's image").config;
    return { shortfall: await boot(this.#components, sandbox, env, signal) };
  }

  flush(_: Sandbox, agent: ReachAgent, before: "save" | "release", signal: AbortSignal) {
    return flushGuest(agent, before, signal);
  }

  limitsReached(_: Sandbox, agent: ReachAgent): Promise<Limit[]> {
    return limitsSeenByGuest(agent);
  }

  async isAlive(instanceId: string): Promise<boolean> {
    const { records, vms } = this.#components;
    const vm = await vms.find(instanceId);
    if (vm?.state === "Unknown" && isUp(vm)) throw vms.stuck(vm);
    return isInStandby(vm) ? !!(await records.find(instanceId))?.isFrozen : isUp(vm);
  }

  /** All VMs share one network, and a restore may change a VM's address. */
  async connect({ instanceId, bootstrap }: Sandbox, signal: AbortSignal): Promise<Duplex> {
    const { records, vms } = this.#components;
    const [{ identities }, vm] = await Promise.all([records.get(instanceId), vms.find(instanceId)]);
    const host = isUp(vm) && vm?.network?.ip;
    if (!host) throw new Error("the VM has no address");
    const servername = nameOf("guest", instanceId);
    const socket = connect({
      ...mutualTls(identities.host),
      host,
      port: bootstrap.port,
      servername,
    });
    return opened(socket.setNoDelay(true), "secureConnect", signal);
  }

  async release(instanceId: string): Promise<void> {
    const { records, vms } = this.#components;
    await vms.stop(instanceId);
    // A boot that got as far as a VM has reported the loss.
    const hasRun = !!(await records.find(instanceId))?.vmId;
    await records.change(instanceId, {
      isFrozen: undefined,
      ...(hasRun && { lostDisk: undefined }),
    });
  }

  async destroy(instanceId: string): Promise<void> {
    await removeVm(this.#components, instanceId);
    await this.#components.records.remove(instanceId);
  }

  async list(): Promise<Holding[]> {
    const { vms, volumes } = this.#components;
    const [all, withCredentials] = await Promise.all([vms.list(), volumes.instanceIds()]);
    const idsOf = (some: typeof all) => some.flatMap(({ tags }) => tags[INSTANCE_TAG] ?? []);
    const up = new Set(idsOf(all.filter(isUp)));
    return [...new Set([...idsOf(all), ...withCredentials])].map((instanceId) => ({
      instanceId,
      hasSandbox: up.has(instanceId),
    }));
  }

  /** The daemon does not tell how much of a disk is used. */
  async usage(instanceId: string): Promise<Usage> {
    const vm = await this.#components.vms.find(instanceId);
    if (vm?.state !== "Running") return create(UsageSchema);
    const stats = await this.#components.owner.api.read(
      statsSchema,
      path`/instances/${vm.id}/stats`,
    );
    const memoryBytes = BigInt(stats.memory_rss_bytes);
    return create(UsageSchema, { memoryBytes, cpuSeconds: stats.cpu_seconds });
  }

  async tidy(): Promise<void> {
    const { copies, volumes, vms } = this.#components;
    await vms.deleteDuplicates();
    await copies.removeUnless((id) => existsSync(this.options.snapshots.folder(id, "disk")));
    await volumes.removeOldAgents(this.bundleRef);
    await this.#images.removeUnused();
  }
}
