// A file or a folder, into an instance.

import { isUtf8 } from "node:buffer";
import { lstatSync, readdirSync, readlinkSync, type Stats, statSync } from "node:fs";
import { open } from "node:fs/promises";
import type { Connection } from "../../client/connection.js";
import { CHUNK_BYTES } from "../../core/chunks.js";
import type { GuestFile } from "./content.js";
import { write } from "./content.js";
import { type Copied, inParallel, inside, locally, refuseGarbled, targetOf } from "./copy.js";

interface Item {
  from: string;
  to: string;
  stat: Stats;
}

export async function upload(
  connection: Connection,
  from: string,
  destination: GuestFile,
  signal: AbortSignal | undefined,
): Promise<Copied> {
  const { instanceId } = destination;
  const stat = await locally("read", from, () => statSync(from));
  const { exists, isDir } = await connection.rpc.statPath(destination, { signal });
  const to = targetOf(
    { path: from, isDir: stat.isDirectory() },
    { path: destination.path, exists, isDir },
  );
  const root = { from, to, stat };
  const copied: Copied = { path: root.to, bytes: 0, skipped: [] };
  const garbled: string[] = [];

  /** Makes each folder before it yields what belongs there. */
  async function* contents(folder: Item, signal: AbortSignal): AsyncGenerator<Item> {
    const mode = folder.stat.mode & 0o7777;
    await connection.rpc.makeDirectory({ instanceId, path: folder.to, mode }, { signal });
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
      await sendFile(item, signal);
    } else if (stat.isSymbolicLink()) {
      const target = await locally("read", from, () => readlinkSync(from, "buffer"));
      const link = { instanceId, path: to, target: String(target), replace: true };
      if (isUtf8(target)) await connection.rpc.makeSymlink(link, { signal });
      else garbled.push(from);
    } else {
      copied.skipped.push(from);
    }
  }

  async function sendFile({ from, to, stat }: Item, signal?: AbortSignal): Promise<void> {
    const file = await locally("read", from, () => open(from));
    try {
      // A pipe's mode says nothing about its content. A file's mode is sent with its type bits,
      // because a mode of 0 would ask for the default.
      const mode = stat.isFile() ? stat.mode : undefined;
      // Each read allocates this much, which adds up over many small files.
      const highWaterMark = Math.min(CHUNK_BYTES, stat.isFile() ? stat.size + 4096 : CHUNK_BYTES);
      const content = file.createReadStream({ highWaterMark });
      const bytes = await write(connection, { instanceId, path: to }, content, { mode, signal });
      copied.bytes += bytes;
    } finally {
      await file.close();
    }
  }

  if (stat.isDirectory()) await inParallel(signal, (signal) => contents(root, signal), send);
  else await sendFile(root, signal);
  refuseGarbled(garbled);
  return copied;
}
