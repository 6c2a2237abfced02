import { lstat, open } from "node:fs/promises";
import { join } from "node:path";
import { create } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { type Size, SizeSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import { namesIn, unlessMissing } from "./files.js";
import { libc } from "./libc.js";
import { run } from "./programs.js";

const COPY_TIMEOUT_MS = 60 * 60_000;
/** Node.js has four threads for all its work on files, and a sync may hold one for long. */
const syncSlot = pLimit(2);

/** Makes all that was written to the file system with this path durable, and waits for no other. */
export async function syncFileSystem(path: string): Promise<void> {
  const file = await open(path, "r");
  await syncSlot(() => libc().syncfs(file.fd)).finally(() => file.close());
}

/** The size of all the files at or under these paths. One with several names counts once. */
export function sizeOf(...paths: string[]): Promise<Size> {
  return sizeOfUnseen(new Set(), ...paths);
}

/** Likewise, but without the files whose inodes have been seen. It adds the others to those. */
export async function sizeOfUnseen(seen: Set<bigint>, ...paths: string[]): Promise<Size> {
  const size = create(SizeSchema);
  async function add(path: string): Promise<void> {
    const found = await unlessMissing(lstat(path, { bigint: true }));
    if (!found || seen.has(found.ino)) return;
    seen.add(found.ino);
    if (found.isDirectory()) {
      for (const name of await namesIn(path)) await add(join(path, name));
    } else {
      size.allocatedBytes += found.blocks * 512n;
      size.apparentBytes += found.size;
    }
  }
  for (const path of paths) await add(path);
  return size;
}

/** Copies a file with its holes. Where the file system can share blocks, it takes no time. */
export async function copySparse(from: string, to: string, signal: AbortSignal): Promise<void> {
  const args = ["--sparse=auto", "--reflink=auto", "--", from, to];
  await run("cp", args, { signal, timeoutMs: COPY_TIMEOUT_MS });
}

/**
 * Copies a file, and makes a hole of every block that holds only zeros. The original keeps its blocks to
 * itself, so that writing to it still needs no room.
 */
export async function copyWithoutZeros(from: string, to: string, signal: AbortSignal) {
  const args = ["--sparse=always", "--reflink=never", "--", from, to];
  await run("cp", args, { signal, timeoutMs: COPY_TIMEOUT_MS });
}

/** Gives a file, which it makes if need be, blocks for all of its first `bytes`. */
export async function allocate(path: string, bytes: number): Promise<void> {
  const file = await open(path, "a");
  await libc()
    .fallocateInThread(file.fd, 0, 0, bytes)
    .finally(() => file.close());
}
