import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import type { Instance } from "@onkernel/hypeman/resources/instances";
import pLimit from "p-limit";
import { remove } from "../../../src/host/files.js";
import type { RunscBinary } from "../../../src/runtimes/runsc/binary.js";
import type { CreateRequest } from "./create-request.js";
import { DISK_FILE, type Disks, untilDetached } from "./disk.js";
import { bytesOf, newId, now } from "./fields.js";
import { guestConfig } from "./guest-config.js";
import type { Images } from "./images.js";
import type { Network, Port } from "./network.js";
import { ApiError, internalError, notFound } from "./route.js";
import { Sandbox } from "./sandbox.js";
import { type Switches, take } from "./switches.js";
import type { Volumes } from "./volumes.js";

export type State = Instance["state"];
export type Command = Pick<CreateRequest, "entrypoint" | "cmd">;

/** What VMs are made from. */
export interface Host {
  dir: string;
  binary: RunscBinary;
  disks: Disks;
  images: Images;
  network: Network;
  switches: Switches;
  volumes: Volumes;
}

export const MEMORY_DIR = "memory";

/** One instance. Its verbs are called inside `inTurn`. */
export class Vm {
  readonly id = newId();
  readonly name: string;
  readonly dir: string;
  command: Command;
  /** Whether the folder holds a memory image. */
  hasMemory = false;
  readonly #turn = pLimit(1);
  readonly #history: Pick<Instance, "created_at" | "started_at" | "stopped_at" | "exit_code"> = {
    created_at: now(),
    started_at: null,
    stopped_at: null,
    exit_code: null,
  };
  #sandbox?: Sandbox;
  #port?: Port;
  #isDeleted = false;
  #hasCrashed = false;
  /** The state shown while a verb is at work. */
  #meanwhile?: State = "Created";
  /** The states shown on the way to Running, each with the time at which it ends. */
  #passing: { state: State; until: number }[] = [];

  constructor(
    private readonly host: Host,
    readonly request: CreateRequest,
    /** By digest, so that a tag that moves does not change the VM. */
    private readonly imageName: string,
  ) {
    this.name = request.name;
    this.dir = join(host.dir, "instances", this.id);
    this.command = { entrypoint: request.entrypoint, cmd: request.cmd };
  }

  get state(): State {
    if (this.#meanwhile) return this.#meanwhile;
    if (this.#hasCrashed && this.host.switches.keepsStaleSockets) return "Unknown";
    if (!this.#sandbox) return this.hasMemory ? "Standby" : "Stopped";
    return this.#passing.find(({ until }) => performance.now() < until)?.state ?? "Running";
  }

  describe(): Instance {
    const { id, name, state } = this;
    const { image, size, overlay_size, vcpus, hypervisor, env, tags, volumes } = this.request;
    const { ip = null, mac = null } = state === "Stopped" ? {} : (this.#port ?? {});
    return {
      ...{ id, name, state, image, size, overlay_size, vcpus, hypervisor, env, tags, volumes },
      ...this.#history,
      state_error: state === "Unknown" ? "dial unix vmm.sock: connect: connection refused" : null,
      expires_at: null,
      has_snapshot: this.hasMemory,
      network: { enabled: true, name: "default", ip, mac },
    };
  }

  pids(): number[] {
    return this.#sandbox?.pids() ?? [];
  }

  async kill(): Promise<void> {
    await this.#sandbox?.kill();
  }

  async crash(): Promise<void> {
    await this.kill();
    this.#hasCrashed = true;
  }

  inTurn<T>(work: () => Promise<T>): Promise<T> {
    return this.#turn(() => (this.#isDeleted ? Promise.reject(notFound("instance")) : work()));
  }

  refuseUnless(verb: string, ...allowed: State[]): void {
    const { state } = this;
    // A Standby that is only passing has no image to work on.
    if (allowed.includes(state) && !(state === "Standby" && this.#sandbox)) return;
    throw new ApiError(409, "invalid_state", `cannot ${verb} from state ${state}`);
  }

  async create(): Promise<void> {
    await this.#showing("Created", async () => {
      await mkdir(this.dir, { recursive: true });
      await this.host.disks.create(join(this.dir, DISK_FILE), bytesOf(this.request.overlay_size));
    });
    await this.boot();
  }

  async boot(): Promise<void> {
    if (take(this.host.switches, "failNextBoot")) throw internalError("the VM did not boot");
    await this.#showing("Created", () => this.#launch());
    this.#history.started_at = now();
    this.#passThrough("Initializing");
  }

  async restore(): Promise<void> {
    if (take(this.host.switches, "failNextRestore")) throw internalError("the VM did not resume");
    await this.#showing("Standby", async () => {
      await this.#launch(join(this.dir, MEMORY_DIR));
      await this.dropMemory();
    });
    this.#passThrough("Standby", "Paused");
  }

  standby(): Promise<void> {
    return this.#showing("Paused", async () => {
      await this.#sandbox?.saveAndEnd(join(this.dir, MEMORY_DIR));
      this.hasMemory = true;
    });
  }

  async stop(graceMs: number): Promise<void> {
    await (graceMs > 0 ? this.#sandbox?.shutDown(graceMs) : this.kill());
  }

  async dropMemory(): Promise<void> {
    this.hasMemory = false;
    await remove(join(this.dir, MEMORY_DIR));
  }

  async delete(graceMs: number): Promise<void> {
    await this.stop(graceMs);
    await untilDetached(join(this.dir, DISK_FILE));
    await remove(this.dir);
    this.host.volumes.detach(this.id);
    this.#isDeleted = true;
  }

  async #launch(memory?: string): Promise<void> {
    const { binary, disks, images, network, volumes } = this.host;
    const { rootfs, config } = images.unpacked(this.imageName);
    // Each of the two replaces only its own half of the image's command.
    const { entrypoint = config.entrypoint, cmd = config.cmd } = this.command;
    const port = network.newPort();
    await untilDetached(join(this.dir, DISK_FILE));
    const sandbox = await Sandbox.launch({
      ...{ binary, port, memory, dir: this.dir },
      memoryBytes: bytesOf(this.request.size),
      mounts: disks.mounts(this.dir, rootfs),
      config: guestConfig({
        argv: [...entrypoint, ...cmd],
        env: { ...config.env, ...this.request.env },
        workdir: config.workdir,
        volumes: this.request.volumes.map(({ volume_id, mount_path, readonly }) => ({
          source: volumes.dirOf(volume_id),
          destination: mount_path,
          readonly,
        })),
      }),
    });
    this.#sandbox = sandbox;
    this.#port = port;
    this.#hasCrashed = false;
    this.#history.exit_code = null;
    sandbox.ended.then((code) => {
      this.#sandbox = undefined;
      Object.assign(this.#history, { exit_code: code, stopped_at: now() });
    });
  }

  async #showing(state: State, work: () => Promise<void>): Promise<void> {
    this.#meanwhile = state;
    await work().finally(() => {
      this.#meanwhile = undefined;
    });
  }

  #passThrough(...states: State[]): void {
    const { settleMs } = this.host.switches;
    const start = performance.now();
    this.#passing = states.map((state, n) => ({ state, until: start + (n + 1) * settleMs }));
  }
}
