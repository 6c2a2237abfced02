import { once } from "node:events";
import { existsSync } from "node:fs";
import { chown, link, writeFile } from "node:fs/promises";
import { createServer, type Socket } from "node:net";
import { join } from "node:path";
import { addAbortSignal } from "node:stream";
import type { BundleStore } from "../../bundles/index.js";
import { BaristaError } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../../host/files.js";
import { alreadyRun, markUsed, USED_MARK } from "../../snapshots/snapshot-store.js";
import type { RuntimeSnapshots, Sandbox } from "../runtime.js";
import type { Choice } from "./accelerator.js";
import { acceleratorOf } from "./bundle.js";
import { FD } from "./command-line.js";
import type { Jail } from "./jail.js";
import type { Machines } from "./machines.js";
import { detachMemory, MEMORY_FILE, takeMemory } from "./memory.js";
import type { Monitor } from "./monitor.js";

const DEVICES_FILE = "devices.bin";
/** The state of the devices takes a few hundred KiB. */
const MAX_DEVICES_BYTES = 16 << 20;

/** Saves and restores virtual machines. Only their devices are written: their memory is a file already. */
export class MicrovmSnapshots implements RuntimeSnapshots {
  readonly fileInPlace = MEMORY_FILE;

  constructor(
    private readonly machines: Machines,
    private readonly bundles: BundleStore,
    private readonly choice: Choice,
  ) {}

  hasBundle(bundleRef: string): boolean {
    return this.bundles.has(bundleRef);
  }

  async save(sandbox: Sandbox, folder: string, signal: AbortSignal): Promise<void> {
    const { machines } = this;
    const { instanceId } = sandbox;
    const devices = await machines.monitor(instanceId, signal, async (monitor) => {
      // QEMU saves a machine only once for each time that it ran.
      if ((await monitor.status()) === "postmigrate") await monitor.execute("cont");
      // A save of a machine that runs corrupts its memory on QEMU 7.2.
      await monitor.execute("stop");
      return receiveDevices(machines.jail(sandbox), monitor);
    });
    await Promise.all([
      writeFile(join(folder, DEVICES_FILE), devices),
      link(machines.memoryPath(instanceId), join(folder, MEMORY_FILE)),
      machines.places.disk(instanceId).sync(),
    ]);
  }

  detach(folder: string, signal: AbortSignal): Promise<void> {
    return detachMemory(join(folder, MEMORY_FILE), signal);
  }

  thaw({ instanceId }: Sandbox): Promise<void> {
    return this.machines.thaw(instanceId);
  }

  async restore(sandbox: Sandbox, folder: string, signal: AbortSignal): Promise<void> {
    if (existsSync(join(folder, USED_MARK))) {
      if (await this.machines.isReady(sandbox.instanceId)) return this.thaw(sandbox);
      throw alreadyRun();
    }
    const { accelerator, description } = this.choice;
    // A trial can fail for a passing reason, so this is no verdict on the memory.
    if (acceleratorOf(this.bundles.path(sandbox.bundleRef)) === "kvm" && accelerator !== "kvm") {
      const message = `The memory was saved on KVM, and guests are now ${description}. Restart the node to try KVM again.`;
      throw new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
    }
    await this.machines.launch(
      sandbox,
      {
        provideMemory: (path) => takeMemory(join(folder, MEMORY_FILE), path, signal),
        savedDevices: join(folder, DEVICES_FILE),
        load: (monitor) => monitor.migrate("migrate-incoming", `fd:${FD.savedDevices}`),
        beforeGo: () => markUsed(folder),
      },
      signal,
    );
  }

  copyDisk(instanceId: string, folder: string, signal: AbortSignal): Promise<void> {
    return this.machines.places.disk(instanceId).copyTo(folder, signal);
  }

  takeDisk(instanceId: string, folder: string): Promise<void> {
    return this.machines.places.disk(instanceId).takeFrom(folder);
  }
}

/** QEMU can open no file of the node's, so it sends the state to a socket in its jail. */
async function receiveDevices({ dir, user }: Jail, monitor: Monitor) {
  const { signal } = monitor;
  const path = dir.file("jail/devices");
  await remove(path);
  const listener = createServer().listen(path);
  const sockets: Socket[] = [];
  listener.on("connection", (socket) => sockets.push(socket)).maxConnections = 1;
  try {
    await once(listener, "listening");
    await chown(path, user, user);
    const [devices] = await Promise.all([
      once(listener, "connection", { signal }).then(([socket]) =>
        readAll(addAbortSignal(signal, socket)),
      ),
      monitor.migrate("migrate", "unix:/devices"),
    ]);
    return devices;
  } finally {
    listener.close();
    for (const socket of sockets) socket.destroy();
  }
}

async function readAll(socket: Socket): Promise<Buffer> {
  const chunks: Buffer[] = [];
  for await (const chunk of socket) {
    chunks.push(chunk);
    if (socket.bytesRead > MAX_DEVICES_BYTES) throw new Error("QEMU's saved state does not end.");
  }
  return Buffer.concat(chunks);
}
