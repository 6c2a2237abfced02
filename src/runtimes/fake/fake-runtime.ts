import type { Duplex } from "node:stream";
import { create } from "@bufbuild/protobuf";
import { guestCommand } from "../../bundles/index.js";
import { BaristaError } from "../../core/errors.js";
import { nodeCommand } from "../../core/guest-command.js";
import { GUEST_BOOT_DIR } from "../../core/guest-layout.js";
import { Kernel } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import {
  ErrorReason,
  RuntimeCapabilitiesSchema,
  type Usage,
  UsageSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../../host/files.js";
import type { BootInputs } from "../boot-inputs.js";
import { writeBootstrap } from "../boot-inputs.js";
import { guestLimits, isAtProcessLimit, type Limit, reached } from "../limits.js";
import type { Holding, Runtime, Sandbox, Started, StartOptions } from "../runtime.js";
import { inScratch } from "../scratch.js";
import { openBridge } from "./bridge.js";
import { containerFlags } from "./container-flags.js";
import { ask, change, withRetries } from "./docker.js";
import { EngineCache } from "./engine-cache.js";
import { checkEngine, ranOutOfMemory, statsOf } from "./engine-facts.js";
import { type Container, Inventory } from "./inventory.js";

interface FakeOptions extends BootInputs {
  /** For files on their way to the engine. It is emptied at each start. */
  scratchDir: string;
  /** These two are as in Runtime. */
  needsNaming: boolean;
  isDormant: boolean;
}

/** Runs instances as Docker containers. A container's writable layer is the instance's disk. */
export class FakeRuntime implements Runtime {
  readonly name = "fake";
  readonly capabilities = create(RuntimeCapabilitiesSchema, {
    diskSnapshot: true,
    guestAgent: true,
  });
  readonly needsNaming: boolean;
  isDormant: boolean;
  readonly #inventory: Inventory;
  readonly #cache: EngineCache;

  private constructor(
    private readonly options: FakeOptions,
    readonly bundleRef: string,
  ) {
    this.needsNaming = options.needsNaming;
    this.isDormant = options.isDormant;
    this.#inventory = new Inventory(options.nodeId);
    this.#cache = new EngineCache(options, this.#inventory);
  }

  /** This does not need the engine, which may come up later. */
  static async open(options: FakeOptions): Promise<FakeRuntime> {
    await remove(options.scratchDir);
    return new FakeRuntime(options, await options.bundles.add(options.guest));
  }

  async probe(): Promise<string> {
    return `Docker ${await checkEngine()}, for development: no memory is kept, and no walls`;
  }

  create(sandbox: Sandbox, signal: AbortSignal): Promise<void> {
    this.isDormant = false;
    return withRetries(async () => {
      if (await this.#inventory.container(sandbox.instanceId)) return;
      // Only an instance that was never booted has no bundle, and so nothing on its disk to lose.
      if (sandbox.bundleRef !== "") throw diskIsGone();
      const image = await this.#cache.image(sandbox.imageDigest, signal);
      await this.#createContainer({ ...sandbox, bundleRef: this.bundleRef }, image, signal);
    }, signal);
  }

  prepare(sandbox: Sandbox, _: StartOptions, signal: AbortSignal): Promise<void> {
    return withRetries(async () => {
      const [container, ...replaced] = await this.#inventory.containersOf(sandbox.instanceId);
      if (!container) throw diskIsGone();
      if (container.isRunning) return;
      for (const { name } of replaced) await change(["rm", name], signal);
      const isCurrent = container.bundleRef === sandbox.bundleRef;
      const name = isCurrent ? container.name : await this.#replace(container, sandbox, signal);
      await this.#copyBootstrap(sandbox, name, signal);
    }, signal);
  }

  async go(
    { instanceId, bundleRef }: Sandbox,
    _: StartOptions,
    signal: AbortSignal,
  ): Promise<Started> {
    const name = this.#inventory.containerName(instanceId, bundleRef);
    const start = () =>
      change(["start", name], signal).catch(async (error) => {
        // `prepare` keeps a container that runs, even one of another bundle and so of another name.
        if (!(await this.isAlive(instanceId))) throw error;
      });
    await withRetries(start, signal);
    return {};
  }

  async isAlive(instanceId: string): Promise<boolean> {
    return (await this.#inventory.container(instanceId))?.isRunning ?? false;
  }

  async connect({ instanceId, bootstrap }: Sandbox, signal: AbortSignal): Promise<Duplex> {
    const container = await this.#inventory.container(instanceId);
    if (!container) throw diskIsGone();
    const node = nodeCommand(await guestCommand(this.options.bundles.path(container.bundleRef)));
    return openBridge(container.name, node, bootstrap.port, signal);
  }

  /** The engine then unmounts the writable layer, which syncs it. */
  release(instanceId: string): Promise<void> {
    return withRetries(async () => {
      // Also if it seems to be at rest: the engine finishes a start that is under way first.
      const container = await this.#inventory.container(instanceId);
      if (container) await change(["stop", container.name]);
    });
  }

  destroy(instanceId: string): Promise<void> {
    return withRetries(async () => {
      for (const { name } of await this.#inventory.containersOf(instanceId)) {
        await change(["rm", "--force", name]);
      }
      for (const id of await this.#inventory.imagesOf(instanceId)) await change(["rmi", id]);
    });
  }

  async list(): Promise<Holding[]> {
    if (this.isDormant) return [];
    const containers = await this.#inventory.containers();
    const ids = [...containers.map((it) => it.instanceId), ...(await this.#inventory.disks())];
    return [...new Set(ids.filter(Boolean))].map((instanceId) => ({
      instanceId,
      hasSandbox: containers.some((it) => it.instanceId === instanceId && it.isRunning),
    }));
  }

  async usage(instanceId: string): Promise<Usage> {
    const container = await this.#inventory.container(instanceId);
    if (!container) return create(UsageSchema, { disk: {} });
    const [size] = await ask(["container", "inspect", "--size", "-f={{.SizeRw}}", container.name]);
    // Docker counts lengths, and says -1 if it could not.
    const bytes = BigInt(Math.max(Number(size) || 0, 0));
    const stats = container.isRunning ? await statsOf(container.name) : {};
    return create(UsageSchema, { ...stats, disk: { allocatedBytes: bytes, apparentBytes: bytes } });
  }

  async limitsReached({ instanceId, resources }: Sandbox): Promise<Limit[]> {
    const container = await this.#inventory.container(instanceId);
    if (!container) return [];
    const [memory, stats] = await Promise.all([
      ranOutOfMemory(container.name),
      container.isRunning ? statsOf(container.name) : undefined,
    ]);
    return reached({ memory, processes: isAtProcessLimit(stats?.tasks ?? 0, resources) });
  }

  async close(hasSandboxes: boolean): Promise<void> {
    // An engine that is down must not keep the node from stopping. The next stop tries again.
    if (!hasSandboxes && !this.isDormant) await this.#cache.removeUnused().catch(() => {});
  }

  /** Returns the container's name. */
  async #createContainer(sandbox: Sandbox, image: string, signal: AbortSignal): Promise<string> {
    const { instanceId, bundleRef } = sandbox;
    const base = await this.#cache.image(sandbox.imageDigest, signal);
    const volume = await this.#cache.bundle(bundleRef, base);
    const { argv, env } = await guestCommand(this.options.bundles.path(bundleRef));
    const name = this.#inventory.containerName(instanceId, bundleRef);
    const labels = this.#inventory.containerLabels(instanceId, bundleRef);
    const flags = [...labels.map((it) => `--label=${it}`), ...containerFlags(sandbox, volume, env)];
    // Without its init the agent is process 1, whose output it can lead to the workload's log.
    const agent = argv.slice(argv.indexOf("--") + 1);
    await change(["create", `--name=${name}`, ...flags, image, ...agent], signal);
    return name;
  }

  /**
   * A container's mounts and command are fixed, so another bundle needs another container. That
   * starts from an image of the old one, which stays until then.
   */
  async #replace(old: Container, sandbox: Sandbox, signal: AbortSignal): Promise<string> {
    const disk = this.#inventory.diskName(sandbox.instanceId);
    await change(["commit", old.name, disk], signal);
    const name = await this.#createContainer(sandbox, disk, signal);
    await change(["rm", old.name], signal);
    return name;
  }

  /** The token travels in a file, because `docker inspect` shows variables and labels. */
  async #copyBootstrap({ bootstrap, resources }: Sandbox, container: string, signal: AbortSignal) {
    const limits = guestLimits(Kernel.SHARED, resources);
    await inScratch(this.options.scratchDir, async (folder) => {
      await writeBootstrap(folder, { ...bootstrap, ...limits, hostEntropyAndClock: true });
      await change(["cp", `${folder}/.`, `${container}:${GUEST_BOOT_DIR}`], signal);
    });
  }
}

function diskIsGone(): BaristaError {
  return new BaristaError(
    ErrorReason.SNAPSHOT_INVALIDATED,
    'Docker no longer has the container that was this instance\'s disk: "docker system prune" removes stopped ones. If the node has the right DOCKER_HOST, destroy the instance.',
  );
}
