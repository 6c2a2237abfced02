// The state of a machine's devices, which is all that a save has to write.
import { createReadStream } from "node:fs";
import { chown, copyFile, writeFile } from "node:fs/promises";
import { buffer } from "node:stream/consumers";
import { remove } from "../../host/files.js";
import { FD } from "./command-line.js";
import type { Jail } from "./jail.js";
import type { Monitor } from "./monitor.js";

export const DEVICES_FILE = "devices.bin";
/** The state of the devices takes a few hundred KiB. */
export const MAX_DEVICES_BYTES = 16 << 20;

/** Despite its name the command needs no Xen. Unlike a migration, it leaves out private memory too. */
export async function saveDevices({ dir, user }: Jail, monitor: Monitor): Promise<Buffer> {
  const path = dir.file("jail/devices");
  try {
    await writeFile(path, "");
    await chown(path, user, user);
    await monitor.execute("xen-save-devices-state", { filename: "/devices", live: false });
    const devices = await buffer(createReadStream(path, { end: MAX_DEVICES_BYTES }));
    if (devices.length > MAX_DEVICES_BYTES) throw new Error("QEMU's saved state does not end.");
    return devices;
  } finally {
    await remove(path);
  }
}

/** QEMU 11 refuses a descriptor of a regular file, and before 8.2 it takes no path. */
export async function loadDevices({ dir, user }: Jail, monitor: Monitor, saved: string) {
  if (monitor.majorVersion < 9) return monitor.migrate("migrate-incoming", `fd:${FD.savedDevices}`);
  const path = dir.file("jail/devices");
  try {
    await copyFile(saved, path);
    await chown(path, user, user);
    await monitor.migrate("migrate-incoming", "file:/devices");
  } finally {
    await remove(path);
  }
}
