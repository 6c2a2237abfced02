// A guest's memory is a file that QEMU maps. A pause gives that file a second name in the snapshot.

import { link, rename, stat, statfs } from "node:fs/promises";
import { dirname } from "node:path";
import { BaristaError } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { MARGIN_BYTES } from "../../host/disk-reserve.js";
import { unlessMissing } from "../../host/files.js";
import { run } from "../../host/programs.js";
import { copyWithoutZeros } from "../../host/space.js";

export const MEMORY_FILE = "memory.img";

/** Gives every page its block. A write to a hole on a full disk would kill QEMU. */
export async function allocateMemory(path: string, bytes: bigint): Promise<void> {
  const { blocks = 0n } = (await unlessMissing(stat(path, { bigint: true }))) ?? {};
  if (blocks * 512n >= bytes) return;
  await checkRoom(path, bytes - blocks * 512n);
  await run("fallocate", ["--length", String(bytes), path]);
}

/**
 * Makes saved memory a machine's own: the very file, unless another snapshot has it too. Then it is
 * the machine's base, and its own file only keeps room for its next pause.
 */
export async function takeMemory(saved: string, path: string, basePath: string): Promise<void> {
  const { nlink, size } = await stat(saved, { bigint: true });
  await link(saved, nlink === 1n ? path : basePath);
  await allocateMemory(path, size);
}

/** Finding out by trying would fill the disk under the instances that run. */
async function checkRoom(path: string, bytes: bigint): Promise<void> {
  const { bavail, bsize } = await statfs(dirname(path));
  const shortMib = Math.ceil((Number(bytes) + MARGIN_BYTES - bavail * bsize) / 2 ** 20);
  if (shortMib <= 0) return;
  throw new BaristaError(
    ErrorReason.RESOURCES_EXHAUSTED,
    `The node's disk is ${shortMib} MiB short of room for the machine's memory. Free some space; "barista df" shows what takes it.`,
  );
}

/** Puts a copy in the place of a name that is shared with a frozen machine. */
export async function detachMemory(saved: string, signal: AbortSignal): Promise<void> {
  await copyWithoutZeros(saved, `${saved}.copy`, signal);
  await rename(`${saved}.copy`, saved);
}
