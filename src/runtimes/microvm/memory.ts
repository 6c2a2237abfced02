// A guest's memory is a file that QEMU maps. A pause gives that file a second name in the snapshot.

import { link, rename, stat } from "node:fs/promises";
import type { Room } from "../../host/room.js";
import { allocate, copyWithoutZeros, sizeOf } from "../../host/space.js";

export const MEMORY_FILE = "memory.img";

/** Gives every page its block. A write to a hole on a full disk would kill QEMU. */
export async function allocateMemory(path: string, bytes: bigint, room: Room): Promise<void> {
  const missingBytes = Number(bytes - (await sizeOf(path)).allocatedBytes);
  if (missingBytes <= 0) return;
  await room.claim(
    "the machine's memory",
    async () => missingBytes,
    () => allocate(path, Number(bytes)),
  );
}

/**
 * Links saved memory to `path`, for the machine to run in. If another snapshot shares the file, it is
 * linked to `basePath` for copy-on-write, and `path` only reserves room for the next pause.
 */
export async function takeMemory(saved: string, path: string, basePath: string, room: Room) {
  const { nlink, size } = await stat(saved, { bigint: true });
  await link(saved, nlink === 1n ? path : basePath);
  await allocateMemory(path, size, room);
}

/** Replaces a hard link to a frozen machine's memory with a copy, so that the machine may run on. */
export async function detachMemory(saved: string, signal: AbortSignal): Promise<void> {
  await copyWithoutZeros(saved, `${saved}.copy`, signal);
  await rename(`${saved}.copy`, saved);
}
