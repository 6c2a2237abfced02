// The parity that ends each pack and recipe. Its format is in proto/barista/journal/v1/pages.proto.
//
// A file is repaired where it lies, and only bytes that are known to be right are written to it. So a
// repair needs no free space and no lock, a crash in it does no harm, and it serves all of the
// file's names.
import { closeSync, fstatSync, fsyncSync, ftruncateSync, openSync } from "node:fs";
import { dirname } from "node:path";
import { crc32 } from "node:zlib";
import { create } from "@bufbuild/protobuf";
import { hasErrno } from "../../core/errors.js";
import { type Parity, ParitySchema } from "../../gen/barista/journal/v1/pages_pb.js";
import { Damage, FORMAT, frame, readAt, readFramed, writeAt } from "./framing.js";
import { checkRoom, type Job } from "./job.js";

const SECTOR_BYTES = 4096;
/** This costs 3 %, and in a full pack it repairs a range as long as two average blocks. */
const SECTORS_PER_GROUP = 32;
/** Damage to a small file may lie across the border of two sectors. */
const MIN_GROUPS = 2;
const POINTER_BYTES = 4;

const sectorsFor = (bytes: number) => Math.ceil(bytes / SECTOR_BYTES);
const sectorOf = (data: Buffer, n: number) =>
  data.subarray(n * SECTOR_BYTES, (n + 1) * SECTOR_BYTES);

/** Whether the file was found not to be as it was written. A disk says EIO of a sector that it has lost. */
const isDamage = (error: unknown) => error instanceof Damage || hasErrno(error, "EIO");

/** The whole of a file with this content. A pack's name covers its parity, so the result must never change. */
export function withParity(content: Uint8Array): Buffer {
  const count = sectorsFor(content.length);
  const groups = Math.max(MIN_GROUPS, Math.ceil(count / SECTORS_PER_GROUP));
  const sectors = Buffer.alloc((count + groups) * SECTOR_BYTES);
  sectors.set(content);
  for (let n = count; n < count + groups; n++)
    restOfGroup(sectors, n, groups).copy(sectorOf(sectors, n));

  const checksums = Array.from({ length: count }, (_, n) => crc32(sectorOf(sectors, n)));
  const parity = create(ParitySchema, { format: FORMAT, paritySectors: groups, checksums });
  const framed = frame(ParitySchema, parity);
  const ending = Buffer.alloc(sectorsFor(framed.length + POINTER_BYTES) * SECTOR_BYTES);
  framed.copy(ending);
  ending.writeUInt32LE(count + groups, ending.length - POINTER_BYTES);
  return Buffer.concat([sectors, ending]);
}

/** Runs work that reads the file. If that finds damage, the file is repaired and the work is run again. */
export function repairing<T>(job: Job, path: string, title: string, work: () => T): T {
  try {
    return work();
  } catch (error) {
    if (!isDamage(error)) throw error;
  }
  // If this finds nothing to do, another job may have just done it.
  let isRepaired = repairContent(path);
  try {
    return work();
  } catch (error) {
    if (isDamage(error)) isRepaired = false;
    if (error instanceof Damage) error.message = beyondRepair(error);
    throw error;
  } finally {
    if (isRepaired) job.report(repaired(title));
  }
}

/**
 * Reads all of a file, repairs its content and its parity, and adds the parity if it has none.
 * `verify` throws unless the content is sound, and gives its length. This returns the whole file.
 */
export function scrubFile(job: Job, path: string, title: string, verify: () => number): Buffer {
  const wasContentRepaired = repairContent(path);
  const contentBytes = verify();
  return withFile(path, "r", (fd) => {
    const { size } = fstatSync(fd);
    const wanted = withParity(readAt(fd, 0, Buffer.alloc(contentBytes)));
    const found = readSectors(fd, sectorsFor(wanted.length));
    const isWhole = size === wanted.length && found.lost.size === 0 && found.data.equals(wanted);
    if (!isWhole) {
      if (size < wanted.length) checkRoom(dirname(path), wanted.length - size);
      withFile(path, "r+", (writable) => {
        writeAt(writable, contentBytes, wanted.subarray(contentBytes));
        ftruncateSync(writable, wanted.length);
        fsyncSync(writable);
      });
    }
    if (wasContentRepaired || (!isWhole && size !== contentBytes)) job.report(repaired(title));
    return wanted;
  });
}

export const beyondRepair = (damage: Damage) => `${damage.message}, and could not be repaired`;
const repaired = (title: string) => `${title} was damaged, and has been repaired`;

/** Rebuilds each damaged sector of the content that is alone in its group. It says if there was one. */
function repairContent(path: string): boolean {
  try {
    return withFile(path, "r+", (fd) => {
      const { checksums, paritySectors: groups } = readParity(fd);
      const { data, lost } = readSectors(fd, checksums.length + groups);
      let isChanged = false;
      for (const [n, checksum] of checksums.entries()) {
        if (!lost.has(n) && crc32(sectorOf(data, n)) === checksum) continue;
        const rebuilt = restOfGroup(data, n, groups);
        if (crc32(rebuilt) !== checksum) continue;
        writeAt(fd, n * SECTOR_BYTES, rebuilt);
        isChanged = true;
      }
      if (isChanged) fsyncSync(fd);
      return isChanged;
    });
  } catch (error) {
    // There is no parity to go by, and the content's own checksums have the last word.
    if (isDamage(error) || hasErrno(error, "ENOENT")) return false;
    throw error;
  }
}

function readParity(fd: number): Parity {
  const { size } = fstatSync(fd);
  const pointer = readAt(fd, Math.max(0, size - POINTER_BYTES), Buffer.alloc(POINTER_BYTES));
  const sector = pointer.readUInt32LE();
  // At the start of the file is a message of another kind.
  if (sector === 0) throw new Damage("the parity is missing");
  return readFramed(ParitySchema, fd, "the parity", sector * SECTOR_BYTES).message;
}

/** The XOR of the other sectors in this one's group, which is what this one must hold. */
function restOfGroup(data: Buffer, sector: number, groups: number): Buffer {
  const words = new Int32Array(data.buffer, data.byteOffset, data.length / 4);
  const sum = new Int32Array(SECTOR_BYTES / 4);
  for (let n = sector % groups; n * sum.length < words.length; n += groups) {
    if (n === sector) continue;
    for (let at = 0; at < sum.length; at++) {
      sum[at] = (sum[at] ?? 0) ^ (words[n * sum.length + at] ?? 0);
    }
  }
  return Buffer.from(sum.buffer);
}

/** Reads one sector at a time, so that one which the disk has lost costs no other. */
function readSectors(fd: number, count: number) {
  const data = Buffer.alloc(count * SECTOR_BYTES);
  const lost = new Set<number>();
  for (let n = 0; n < count; n++) {
    try {
      readAt(fd, n * SECTOR_BYTES, sectorOf(data, n));
    } catch (error) {
      if (!isDamage(error)) throw error;
      lost.add(n);
    }
  }
  return { data, lost };
}

function withFile<T>(path: string, flags: string, work: (fd: number) => T): T {
  const fd = openSync(path, flags);
  try {
    return work(fd);
  } finally {
    closeSync(fd);
  }
}
