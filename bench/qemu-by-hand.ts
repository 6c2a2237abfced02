import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { cp, mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { remove, syncPath } from "../src/host/files.js";
import { run } from "../src/host/programs.js";
import type { Accelerator } from "../src/runtimes/microvm/bundle.js";
import { kernelOptions, PROCESSOR } from "../src/runtimes/microvm/command-line.js";
import { KERNEL_DIR, QEMU } from "../src/runtimes/microvm/installation.js";
import { Monitor } from "../src/runtimes/microvm/monitor.js";
import { SERVER_SOURCE } from "../test/support/workload.js";
import { firstReply, SETTLE_MS, type Subject } from "./subject.js";

const GUEST_MAC = "02:00:00:00:00:02";
let made = 0;

export interface Machine {
  accelerator: Accelerator;
  /** The path of the image, as erofs. */
  image: string;
  heapMib: number;
  ramMib: bigint;
  cpus: number;
}

/**
 * The baseline: the workload alone on the same QEMU and kernel, with no agent, writable disk, jail,
 * cgroup or journal. Its tap device is made off the clock, and outlasts a pause.
 */
export class QemuByHand implements Subject {
  readonly #tap = `testtap${++made}`;
  readonly #host = `198.51.100.${made * 4 + 1}`;
  readonly address = `198.51.100.${made * 4 + 2}`;
  #qemu?: ChildProcess;

  private constructor(
    private readonly dir: string,
    private readonly machine: Machine,
  ) {}

  static async create(dir: string, machine: Machine) {
    const subject = new QemuByHand(dir, machine);
    await subject.#makeInitramfs();
    const tap = subject.#tap;
    const commands = [
      `tuntap add ${tap} mode tap`,
      `address add ${subject.#host}/30 dev ${tap}`,
      `link set ${tap} up`,
      `neighbour add ${subject.address} lladdr ${GUEST_MAC} dev ${tap}`,
    ];
    await run("ip", ["-batch", "-"], { input: `${commands.join("\n")}\n` });
    return subject;
  }

  get savedIn() {
    return this.dir;
  }

  async start() {
    await this.#launch([]);
    await this.#monitor((monitor) => monitor.execute("cont"));
    // The guest's network is down at first.
    for (;;) {
      const secret = await firstReply(this.address).catch(() => undefined);
      if (secret) return secret;
      if (this.#qemu?.exitCode !== null) throw new Error("QEMU has ended.");
    }
  }

  async pause() {
    await this.#monitor(async (monitor) => {
      await monitor.execute("stop");
      await monitor.migrate("migrate", "exec:cat >devices", "x-ignore-shared");
    });
    await this.#kill();
    await Promise.all(["devices", "ram"].map((name) => syncPath(join(this.dir, name))));
  }

  async resume() {
    await this.#launch(["-incoming", "defer"]);
    await this.#monitor(async (monitor) => {
      await monitor.migrate("migrate-incoming", "exec:cat devices", "x-ignore-shared");
      await monitor.execute("cont");
    });
    return firstReply(this.address);
  }

  settle() {
    return setTimeout(SETTLE_MS);
  }

  async close() {
    await this.#kill();
    await run("ip", ["link", "delete", this.#tap]);
    await remove(this.dir);
  }

  async #launch(more: string[]) {
    const { accelerator, image, ramMib, cpus } = this.machine;
    const args = [
      ...["-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-S"],
      ...["-M", "microvm,rtc=on,memory-backend=ram", ...PROCESSOR[accelerator]],
      ...["-smp", String(cpus), "-m", String(ramMib), "-serial", "file:console"],
      ...["-object", `memory-backend-file,id=ram,size=${ramMib}M,mem-path=ram,share=on`],
      ...["-kernel", join(KERNEL_DIR, "vmlinuz"), "-initrd", "initramfs"],
      ...["-append", kernelOptions(accelerator), "-qmp", "unix:monitor,server=on,wait=off"],
      ...["-drive", `id=image,file=${image},format=raw,if=none,readonly=on`],
      ...["-device", "virtio-blk-device,drive=image"],
      ...["-netdev", `tap,id=net,ifname=${this.#tap},script=no,downscript=no`],
      ...["-device", `virtio-net-device,netdev=net,mac=${GUEST_MAC}`],
    ];
    this.#qemu = spawn(QEMU, [...args, ...more], { cwd: this.dir, stdio: "inherit" });
    while (!existsSync(join(this.dir, "monitor")) && this.#qemu.exitCode === null) {
      await setTimeout(1);
    }
  }

  #monitor<T>(work: (monitor: Monitor) => Promise<T>) {
    return Monitor.with(join(this.dir, "monitor"), undefined, work);
  }

  async #kill() {
    if (this.#qemu?.kill("SIGKILL")) await once(this.#qemu, "exit");
    await remove(join(this.dir, "monitor"));
  }

  async #makeInitramfs() {
    const root = join(this.dir, "root");
    const init = `#!/busybox sh
      /busybox mkdir /dev /image; /busybox mount -t devtmpfs dev /dev
      for module in /modules/*; do /busybox insmod $module; done
      /busybox mount -t erofs /dev/vda /image; /busybox mount -t tmpfs tmp /image/tmp
      /busybox ip link set lo up; /busybox ip link set eth0 up
      /busybox ip address add ${this.address}/30 dev eth0
      HEAP_MIB=${this.machine.heapMib} exec /busybox chroot /image /usr/bin/node -e "$(/busybox cat /server)"`;
    await mkdir(root, { recursive: true });
    for (const name of ["busybox", "modules"]) {
      await cp(join(KERNEL_DIR, name), join(root, name), { recursive: true });
    }
    await writeFile(join(root, "init"), init, { mode: 0o755 });
    await writeFile(join(root, "server"), SERVER_SOURCE);
    await run("sh", ["-c", "find . | ./busybox cpio -o -H newc >../initramfs"], { cwd: root });
  }
}
