import { once } from "node:events";
import { existsSync } from "node:fs";
import { mkdir, readFile, symlink, writeFile } from "node:fs/promises";
import { connect } from "node:net";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import type { Duplex } from "node:stream";
import { create, toBinary } from "@bufbuild/protobuf";
import pLimit from "p-limit";

import { type BundleStore, guestCommand, guestFiles } from "../../bundles/index.js";
import { BaristaError, hasErrno } from "../../core/errors.js";
import { BOOTSTRAP_FILE } from "../../core/guest-layout.js";
import { required } from "../../core/required.js";
import { BootstrapSchema } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { ErrorReason, RuntimeCapabilitiesSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { Cgroup } from "../../host/cgroup.js";
import { readIfPresent, remove, syncPath, unlessMissing } from "../../host/files.js";
import { pollUntil } from "../../host/processes.js";
import type { ImageStore } from "../../images/image-store.js";
import type { Network } from "../../network/network.js";
import { USED_MARK } from "../../snapshots/snapshot-store.js";
import type { Runtime, Sandbox } from "../runtime.js";
import type { RunscBinary } from "./binary.js";
import { containerConfig } from "./config.js";
import { createDisk, rootMounts, syncDisk } from "./disk.js";
import { killAll, type Launch, launch, settleLaunch } from "./launcher.js";
import { Guards, needsGuards } from "./legacy/guards.js";
import { RunDir } from "./run-dir.js";
import { Saver, thaw } from "./saver.js";

/** Room for gVisor and the guest agent, on top of the memory that the workload was promised. */
const OVERHEAD_MIB = 128n;
const MAX_HOST_TASKS = 16_384;
const TRAITS_FILE = "runsc/traits.json";

/** What a bundle says about the runsc in it. */
type Traits = Pick<RunscBinary, "release" | "backgroundRestore">;

export interface RunscOptions {
  nodeId: string;
  binary: RunscBinary;
  /** Holds a folder for each instance. */
  instancesDir: string;
  bundles: BundleStore;
  images: ImageStore;
  network: Network;
}

/** Runs instances under gVisor. */
export class RunscRuntime implements Runtime {
  readonly name = "runsc";
  readonly capabilities;
  readonly #guards: Guards;
  /** Launches queue here, so that a crowd of them cannot starve each other into a timeout. */
  readonly #launchSlot = pLimit(2 * availableParallelism());

  private constructor(
    private readonly options: RunscOptions,
    readonly bundleRef: string,
  ) {
    this.#guards = new Guards(options.network);
    this.capabilities = create(RuntimeCapabilitiesSchema, {
      memorySnapshot: true,
      diskSnapshot: true,
      guestAgent: true,
      lazyRestore: options.binary.backgroundRestore,
    });
  }

  static async open(options: RunscOptions): Promise<RunscRuntime> {
    const { files, release, backgroundRestore } = options.binary;
    const traits: Traits = { release, backgroundRestore };
    const bundleRef = await options.bundles.add({
      ...(await guestFiles()),
      ...Object.fromEntries(Object.entries(files).map(([name, path]) => [`runsc/${name}`, path])),
      [TRAITS_FILE]: Buffer.from(JSON.stringify(traits)),
    });
    const runtime = new RunscRuntime(options, bundleRef);
    // Whatever the current runsc is, an instance may have been booted by an older one.
    await runtime.#guards.handshakes.watch();
    return runtime;
  }

  async close(): Promise<void> {
    await this.#guards.handshakes.unwatch();
  }

  async probe(): Promise<string> {
    const { version, release } = this.options.binary;
    return `gVisor ${version}${needsGuards(release) ? ", an old release that runs with guards" : ""}`;
  }

  create({ instanceId, resources }: Sandbox, signal: AbortSignal): Promise<void> {
    return createDisk(this.#disk(instanceId), resources.diskMib, signal);
  }

  async boot(sandbox: Sandbox, signal: AbortSignal): Promise<void> {
    if (!(await this.#adopt(sandbox.instanceId))) await this.#launch(sandbox, undefined, signal);
  }

  async restore(sandbox: Sandbox, folder: string, signal: AbortSignal): Promise<void> {
    const mark = join(folder, USED_MARK);
    const adopted = await this.#adopt(sandbox.instanceId);
    if (existsSync(mark)) {
      if (adopted) return;
      const message = "The memory image has already run, and that sandbox is gone.";
      throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
    }
    const { backgroundRestore } = await this.#traits(sandbox);
    const flags = backgroundRestore ? ["-background"] : [];
    await this.#launch(sandbox, { folder, mark, flags }, signal);
  }

  async isAlive(instanceId: string): Promise<boolean> {
    const pid = await this.#runDir(instanceId).pid("sandbox");
    return pid !== undefined && (await this.#cgroup(instanceId).pids()).includes(pid);
  }

  async connect({ address, bootstrap }: Sandbox, signal: AbortSignal): Promise<Duplex> {
    const socket = connect({ host: address, port: bootstrap.port, noDelay: true });
    await once(socket, "connect", { signal }).catch((error) => {
      socket.destroy();
      throw error;
    });
    return socket;
  }

  async save(sandbox: Sandbox, folder: string, signal: AbortSignal): Promise<void> {
    const dir = this.#runDir(sandbox.instanceId);
    const saver = new Saver(dir, folder, signal);
    // The image counts against the sandbox's limit until it is on disk.
    await this.#cgroup(sandbox.instanceId).limitMemory(2n * memoryLimit(sandbox));
    if (needsGuards((await this.#traits(sandbox)).release)) {
      await this.#guards.save(saver, sandbox.address, signal);
    } else {
      await saver.freeze();
      await saver.write();
    }
    await syncDisk(dir, required(await dir.pid("holder"), "the sandbox's holder"));
  }

  async thaw(sandbox: Sandbox): Promise<void> {
    await thaw(this.#runDir(sandbox.instanceId));
    await this.#cgroup(sandbox.instanceId).limitMemory(memoryLimit(sandbox));
  }

  async release(instanceId: string): Promise<void> {
    const dir = this.#runDir(instanceId);
    const cgroup = this.#cgroup(instanceId);
    const link = await readIfPresent(dir.file("link"));
    await Promise.all([killAll(dir, cgroup), link && this.options.network.removeLink(link)]);
    const removeCgroup = () =>
      cgroup.remove().then(
        () => true,
        (error) => (hasErrno(error, "EBUSY") ? false : Promise.reject(error)),
      );
    await pollUntil("the sandbox's cgroup to empty", 60_000, removeCgroup);
    await Promise.all([unlessMissing(syncPath(this.#disk(instanceId))), remove(dir.path)]);
  }

  async destroy(instanceId: string): Promise<void> {
    await this.release(instanceId);
    await remove(join(this.options.instancesDir, instanceId));
  }

  async #adopt(instanceId: string): Promise<boolean> {
    const hasRun = await settleLaunch(this.#runDir(instanceId), this.#cgroup(instanceId));
    return hasRun && this.isAlive(instanceId);
  }

  #launch(sandbox: Sandbox, image: Launch["image"], signal: AbortSignal): Promise<void> {
    const { instanceId, address, resources } = sandbox;
    const dir = this.#runDir(instanceId);
    const cgroup = this.#cgroup(instanceId);
    const limits = {
      memoryBytes: memoryLimit(sandbox),
      cpus: resources.vcpu,
      tasks: MAX_HOST_TASKS,
    };
    const beforeGo = () => this.options.network.finishLink(address);
    return this.#launchSlot(async () => {
      if (existsSync(dir.path)) await this.release(instanceId);
      try {
        await this.#prepare(sandbox, dir);
        await cgroup.create(limits);
        await launch({ dir, cgroup, image, beforeGo }, signal);
      } catch (error) {
        await this.release(instanceId);
        throw error;
      }
    });
  }

  /** Writes all that the launcher reads. */
  async #prepare(sandbox: Sandbox, dir: RunDir): Promise<void> {
    const { instanceId, address, resources } = sandbox;
    const { bundles, images, network } = this.options;
    const bundle = bundles.path(sandbox.bundleRef);
    const image = required(await images.get(sandbox.imageDigest), "the instance's image");
    const hostname = instanceId.toLowerCase();
    const link = network.planLink(address);
    const files = network.guestFiles(hostname, address);
    const bootstrap = { ...sandbox.bootstrap, files, hostEntropyAndClock: true };
    const mounts = [
      ...rootMounts(dir),
      // runsc tells the guest the total that it reads here.
      `${dir.file("meminfo")} /proc/meminfo none bind 0 0`,
      ...(needsGuards((await this.#traits(sandbox)).release) ? [Guards.mount] : []),
    ];
    const config = containerConfig(dir, { hostname, ...(await guestCommand(bundle)) });

    await mkdir(dir.path, { recursive: true, mode: 0o700 });
    await Promise.all(["disk", "rootfs", "boot"].map((name) => mkdir(dir.file(name))));
    await Promise.all([
      symlink(bundle, dir.file("bundle")),
      symlink(image.rootfs, dir.file("image")),
      symlink(this.#disk(instanceId), dir.file("disk.img")),
      writeFile(dir.file("fstab"), `${mounts.join("\n")}\n`),
      writeFile(dir.file("meminfo"), `MemTotal: ${resources.memMib * 1024n} kB\n`),
      writeFile(dir.file("link"), network.linkName(address)),
      writeFile(dir.file("host.ip"), link.host),
      writeFile(dir.file("guest.ip"), link.guest),
      writeFile(dir.file("config.json"), JSON.stringify(config)),
      writeFile(dir.file(`boot/${BOOTSTRAP_FILE}`), toBinary(BootstrapSchema, bootstrap), {
        mode: 0o400,
      }),
    ]);
  }

  async #traits({ bundleRef }: Sandbox): Promise<Traits> {
    return JSON.parse(
      await readFile(join(this.options.bundles.path(bundleRef), TRAITS_FILE), "utf8"),
    );
  }

  #disk(instanceId: string): string {
    return join(this.options.instancesDir, instanceId, "disk.img");
  }

  #runDir(instanceId: string): RunDir {
    return new RunDir(`/run/barista/${this.options.nodeId}.${instanceId}`);
  }

  #cgroup(instanceId: string): Cgroup {
    return new Cgroup("barista", `${this.options.nodeId}.${instanceId}`);
  }
}

function memoryLimit({ resources }: Sandbox): bigint {
  return (resources.memMib + OVERHEAD_MIB) << 20n;
}
