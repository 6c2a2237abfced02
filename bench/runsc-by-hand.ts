import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { namesIn, remove, syncPath } from "../src/host/files.js";
import { run } from "../src/host/programs.js";
import { GUEST_MAC, HOST_MAC } from "../src/network/network.js";
import type { RunscBinary } from "../src/runtimes/runsc/binary.js";
import { needsGuards } from "../src/runtimes/runsc/legacy/guards.js";
import { repairImage } from "../src/runtimes/runsc/legacy/repair.js";
import { SERVER_SOURCE } from "../test/support/workload.js";
import { firstReply, SETTLE_MS, type Subject } from "./subject.js";

/** Each subject has a /30 of 192.0.2.0/25, and they are used in turn. */
const NETWORKS = 32;
let subjectsMade = 0;
/** The old gVisor does not start on a new kernel without this, which takes about 3 ms. */
const HIDE_SETTINGS = [
  "unshare",
  "--mount",
  "sh",
  "-c",
  'mount -t tmpfs none /proc/sys/net && exec "$@"',
  "sh",
];

/**
 * The baseline: the workload alone under runsc, with no agent, disk image, cgroup or journal. Its
 * network namespace is made off the clock, so all that is timed is runsc and the reply.
 */
export class RunscByHand implements Subject {
  readonly #number = subjectsMade++ % NETWORKS;
  readonly #namespace = `barista-bench-${process.pid}-${this.#number}`;
  readonly #link = `testhand${this.#number}`;
  readonly address = `192.0.2.${4 * this.#number + 2}`;
  /** A command that runsc is started by, such as one that joins a cgroup. */
  wrapper: string[] = [];
  #lives = 0;
  #isSaved = false;

  private constructor(
    private readonly binary: RunscBinary,
    private readonly dir: string,
  ) {}

  static async create(
    binary: RunscBinary,
    dir: string,
    rootfs: string,
    heapMib: number,
    args = ["/usr/bin/node", "-e", SERVER_SOURCE],
  ) {
    await mkdir(dir, { recursive: true });
    const subject = new RunscByHand(binary, dir);
    const config = {
      ociVersion: "1.0.2",
      root: { path: rootfs, readonly: true },
      process: {
        args,
        env: [`HEAP_MIB=${heapMib}`],
        cwd: "/",
        user: { uid: 0, gid: 0 },
      },
      mounts: [{ destination: "/tmp", type: "tmpfs", source: "tmpfs" }],
      linux: {
        namespaces: [
          ...["pid", "mount", "ipc", "uts"].map((type) => ({ type })),
          { type: "network", path: `/run/netns/${subject.#namespace}` },
        ],
      },
    };
    await writeFile(join(dir, "config.json"), JSON.stringify(config));
    await subject.#makeNetwork();
    return subject;
  }

  get savedIn() {
    return join(this.dir, `image-${this.#lives}`);
  }

  async start() {
    await this.runsc("run", "-detach");
    return firstReply(this.address);
  }

  async pause() {
    await this.runsc(
      "checkpoint",
      "-compression=none",
      "-exclude-committed-zero-pages",
      "-image-path",
      this.savedIn,
    );
    await Promise.all(
      (await namesIn(this.savedIn)).map((name) => syncPath(join(this.savedIn, name))),
    );
    this.#isSaved = true;
  }

  async settle() {
    if (this.#isSaved) {
      // Unrepaired, the old gVisor's image often comes back spinning or deaf.
      if (needsGuards(this.binary.release)) repairImage(join(this.savedIn, "checkpoint.img"));
      await this.#removeNetwork();
      await this.#makeNetwork();
      this.#isSaved = false;
    }
    await remove(join(this.dir, `image-${this.#lives - 1}`));
    await setTimeout(SETTLE_MS);
  }

  async resume() {
    const image = this.savedIn;
    this.#lives++;
    await this.runsc(
      "restore",
      "-detach",
      ...(this.binary.backgroundRestore ? ["-background"] : []),
      "-image-path",
      image,
    );
    return firstReply(this.address);
  }

  async close() {
    for (; this.#lives >= 0; this.#lives--) await this.runsc("delete", "-force");
    await this.#removeNetwork();
    // Newer releases keep a namespace mounted in their state folder.
    await run("umount", ["--recursive", "--quiet", join(this.dir, "state/null-netns")]).catch(
      () => {},
    );
    await remove(this.dir);
  }

  exec(...argv: string[]) {
    return this.#run(["exec"], argv);
  }

  runsc(...command: string[]) {
    return this.#run(command);
  }

  async #run(command: string[], argv: string[] = []) {
    const flags = [
      `--root=${this.dir}/state`,
      "--overlay2=none",
      "--net-disconnect-ok",
      "--ignore-cgroups",
    ];
    const runsc = [
      ...this.wrapper,
      this.binary.path,
      ...flags,
      ...command,
      `life-${this.#lives}`,
      ...argv,
    ];
    const launches = ["run", "restore"].includes(command[0] ?? "");
    const [program = "", ...args] =
      launches && needsGuards(this.binary.release) ? [...HIDE_SETTINGS, ...runsc] : runsc;
    // A detached sandbox keeps runsc's output open, so there can be no pipe.
    const child = spawn(program, args, { cwd: this.dir, stdio: "ignore" });
    const [code] = await once(child, "exit");
    if (code !== 0) throw new Error(`runsc ${command[0]} exited with ${code}.`);
  }

  async #makeNetwork() {
    const host = [
      `netns add ${this.#namespace}`,
      // A restored guest may remember both of these addresses.
      `link add ${this.#link} address ${HOST_MAC} type veth peer name eth0 address ${GUEST_MAC} netns ${this.#namespace}`,
      `address add 192.0.2.${4 * this.#number + 1}/30 dev ${this.#link}`,
      `link set ${this.#link} up`,
    ];
    const guest = ["link set lo up", `address add ${this.address}/30 dev eth0`, "link set eth0 up"];
    await run("ip", ["-batch", "-"], { input: `${host.join("\n")}\n` });
    await run("ip", ["-n", this.#namespace, "-batch", "-"], { input: `${guest.join("\n")}\n` });
  }

  async #removeNetwork() {
    await run("ip", ["-batch", "-"], {
      input: `link delete ${this.#link}\nnetns delete ${this.#namespace}\n`,
    });
  }
}
