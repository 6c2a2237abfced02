// A file or a folder, into an instance.
import { isUtf8 } from "node:buffer";
import { lstatSync, readdirSync, readlinkSync, type Stats, statSync } from "node:fs";
import { open } from "node:fs/promises";
import type { InstanceHandle } from "../sdk/index.js";
import { type Copied, inParallel, inside, locally, refuseGarbled, targetOf } from "./copy.js";

const CHUNK_BYTES = 256 << 10;

type Files = InstanceHandle["files"];

interface Item {
  from: string;
  to: string;
  stat: Stats;
}

export async function upload({ files }: InstanceHandle, from: string, to: string): Promise<Copied> {
  const stat = await locally("read", from, () => statSync(from));
  const { exists, isDir } = await files.stat(to);
  const path = targetOf({ path: from, isDir: stat.isDirectory() }, { path: to, exists, isDir });
  const item = { from, to: path, stat };
  if (stat.isDirectory()) return uploadFolder(files, item);
  return { path, bytes: await uploadFile(files, item), skipped: [] };
}

async function uploadFolder(files: Files, root: Item): Promise<Copied> {
  const copied: Copied = { path: root.to, bytes: 0, skipped: [] };
  const garbled: string[] = [];

  /** Makes each folder before it gives out what belongs there. */
  async function* contents(folder: Item, signal: AbortSignal): AsyncGenerator<Item> {
    await files.mkdir(folder.to, { mode: folder.stat.mode & 0o7777, signal });
    const names = await locally("read", folder.from, () => readdirSync(folder.from, "buffer"));
    for (const name of names) {
      const [from, to] = [inside(folder.from, String(name)), inside(folder.to, String(name))];
      if (!isUtf8(name)) {
        garbled.push(from);
        continue;
      }
      const item = { from, to, stat: await locally("read", from, () => lstatSync(from)) };
      if (item.stat.isDirectory()) yield* contents(item, signal);
      else yield item;
    }
  }

  async function send(item: Item, signal: AbortSignal): Promise<void> {
    const { from, to, stat } = item;
    if (stat.isFile()) {
      const bytes = await uploadFile(files, item, signal);
      copied.bytes += bytes;
    } else if (stat.isSymbolicLink()) {
      const target = await locally("read", from, () => readlinkSync(from, "buffer"));
      if (isUtf8(target)) await files.symlink(String(target), to, { replace: true, signal });
      else garbled.push(from);
    } else {
      copied.skipped.push(from);
    }
  }

  await inParallel((signal) => contents(root, signal), send);
  refuseGarbled(garbled);
  return copied;
}

async function uploadFile(files: Files, { from, to, stat }: Item, signal?: AbortSignal) {
  const file = await locally("read", from, () => open(from));
  try {
    // The mode of a pipe says nothing about what comes through it. That of a file goes with its
    // type bits, or one of 000 would ask for the default.
    const mode = stat.isFile() ? stat.mode : undefined;
    // Each read allocates this much, which adds up over many small files.
    const highWaterMark = Math.min(CHUNK_BYTES, stat.isFile() ? stat.size + 4096 : CHUNK_BYTES);
    return await files.writeFile(to, file.createReadStream({ highWaterMark }), { mode, signal });
  } finally {
    await file.close();
  }
}
