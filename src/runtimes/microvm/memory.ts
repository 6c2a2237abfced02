// A guest's memory is a file that QEMU maps. A pause gives that file a second name in the snapshot.
import { link, rename, stat } from "node:fs/promises";
import { run } from "../../host/programs.js";
import { copyWithoutZeros } from "../../host/space.js";

export const MEMORY_FILE = "memory.img";

/** Gives every page its block. A write to a hole on a full disk would kill QEMU. */
export async function allocateMemory(path: string, bytes: bigint): Promise<void> {
  await run("fallocate", ["--length", String(bytes), path]);
}

/** Makes saved memory a machine's own: the very file, unless another snapshot has it too. */
export async function takeMemory(saved: string, path: string, signal: AbortSignal): Promise<void> {
  const { nlink, size } = await stat(saved, { bigint: true });
  await (nlink === 1n ? link(saved, path) : copyWithoutZeros(saved, path, signal));
  const { blocks } = await stat(path, { bigint: true });
  if (blocks * 512n < size) await allocateMemory(path, size);
}

/** Puts a copy in the place of a name that is shared with a frozen machine. */
export async function detachMemory(saved: string, signal: AbortSignal): Promise<void> {
  await copyWithoutZeros(saved, `${saved}.copy`, signal);
  await rename(`${saved}.copy`, saved);
}
