// Memory that another snapshot has too is mapped privately. The host's kernel then shares each page
// among all such machines, until one of them writes to it.
import { chmod, type FileHandle, open, readFile, readlink, stat } from "node:fs/promises";
import { required } from "../../core/required.js";
import { namesIn, remove, unlessMissing } from "../../host/files.js";
import { run } from "../../host/programs.js";
import type { RunDir } from "../local/run-dir.js";
import type { Monitor } from "./monitor.js";

/** In an instance's folder, the shared memory that its machine began with. */
export const BASE_FILE = "base.img";

const PAGE_BYTES = 4096;
const CHUNK_PAGES = 1024;
const COPY_TIMEOUT_MS = 60 * 60_000;
/** The last of a page's eight bytes in /proc/PID/pagemap. */
const [PRESENT, SWAPPED, OF_FILE] = [0x80, 0x40, 0x20];

/** QEMU before 8.2 insists on opening the file for writing. It lies where only root can reach it. */
export function offerBase(path: string): Promise<void> {
  return chmod(path, 0o666);
}

/**
 * Leaves a QEMU that has mapped the file no way to write to it, before its guest can take it over.
 * No command closes a descriptor, but this one does so when it finds that it is no tap device.
 */
export async function withdrawBase(dir: RunDir, monitor: Monitor): Promise<void> {
  const qemu = await pidOf(dir);
  for (const fd of await descriptorsOfMemory(qemu)) {
    await monitor.execute("netdev_add", { type: "tap", id: "none", fd }).catch(() => {});
  }
  if ((await descriptorsOfMemory(qemu)).length > 0) {
    throw new Error("This QEMU keeps the shared memory open for writing.");
  }
  await remove(dir.file("jail/memory"));
}

/** Writes all of a frozen machine's memory to its own file: the base, and over it what has changed. */
export async function gatherMemory(dir: RunDir, base: string, path: string, signal: AbortSignal) {
  const copy = [`if=${base}`, `of=${path}`, "bs=256K", "conv=notrunc,sparse"];
  await run("dd", copy, { signal, timeoutMs: COPY_TIMEOUT_MS });

  const qemu = await pidOf(dir);
  const maps = await readFile(`/proc/${qemu}/maps`, "utf8");
  const { ino } = await stat(base, { bigint: true });
  const start = new RegExp(`^([\\da-f]+)-\\S+ rw-p 0+ \\S+ ${ino} `, "m").exec(maps)?.[1];
  const firstPage = Number.parseInt(required(start, "the machine's memory"), 16) / PAGE_BYTES;
  const files: FileHandle[] = [];
  const opened = async (name: string, flags: string) => {
    const file = await open(name, flags);
    files.push(file);
    return file;
  };
  try {
    const pagemap = await opened(`/proc/${qemu}/pagemap`, "r");
    const memory = await opened(`/proc/${qemu}/mem`, "r");
    const own = await opened(path, "r+");
    const buffer = Buffer.alloc(CHUNK_PAGES * PAGE_BYTES);
    const count = (await own.stat()).size / PAGE_BYTES;
    for await (const { page, length } of changedRuns(pagemap, firstPage, count)) {
      signal.throwIfAborted();
      const data = buffer.subarray(0, length * PAGE_BYTES);
      await readAll(memory, data, (firstPage + page) * PAGE_BYTES);
      const { bytesWritten } = await own.write(data, 0, data.length, page * PAGE_BYTES);
      if (bytesWritten < data.length) throw new Error("The machine's memory was not all written.");
    }
  } finally {
    await Promise.all(files.map((file) => file.close()));
  }
}

async function* changedRuns(pagemap: FileHandle, firstPage: number, count: number) {
  for (let chunk = 0; chunk < count; chunk += CHUNK_PAGES) {
    const pages = Math.min(CHUNK_PAGES, count - chunk);
    const entries = await readAll(pagemap, Buffer.alloc(pages * 8), (firstPage + chunk) * 8);
    const isChanged = (n: number) => {
      const flags = entries[n * 8 + 7] ?? 0;
      return (flags & (PRESENT | SWAPPED)) !== 0 && (flags & OF_FILE) === 0;
    };
    for (let end = 0; end < pages; end++) {
      const first = end;
      while (isChanged(end)) end++;
      if (end > first) yield { page: chunk + first, length: end - first };
    }
  }
}

async function readAll(file: FileHandle, buffer: Buffer, position: number): Promise<Buffer> {
  const { bytesRead } = await file.read(buffer, 0, buffer.length, position);
  if (bytesRead < buffer.length) throw new Error("The machine's memory could not all be read.");
  return buffer;
}

async function descriptorsOfMemory(qemu: number): Promise<string[]> {
  const fds = await namesIn(`/proc/${qemu}/fd`);
  const targets = await Promise.all(
    fds.map((fd) => unlessMissing(readlink(`/proc/${qemu}/fd/${fd}`))),
  );
  return fds.filter((_, n) => targets[n]?.endsWith("/memory"));
}

async function pidOf(dir: RunDir): Promise<number> {
  return required(await dir.pid("sandbox"), "QEMU's process");
}
