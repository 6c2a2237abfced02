// The part of the kernel's FUSE protocol that a file system of one file needs, from <linux/fuse.h>.
import { readSync, writevSync } from "node:fs";
import { constants } from "node:os";

const { EAGAIN, ECONNABORTED, EINTR, EINVAL, EIO, ENODEV, ENOENT, ENOSYS, EOPNOTSUPP } =
  constants.errno;

const OP = {
  forget: 2,
  getattr: 3,
  open: 14,
  read: 15,
  write: 16,
  statfs: 17,
  release: 18,
  fsync: 20,
  init: 26,
  interrupt: 36,
  batchForget: 42,
  fallocate: 43,
};
const [MAJOR, MINOR] = [7, 31];
/** FUSE_BIG_WRITES and FUSE_MAX_PAGES. */
const INIT_FLAGS = (1 << 5) | (1 << 22);
/** The guest's file system and the host's both have a cache, which is enough. */
const FOPEN_DIRECT_IO = 1;
/** FALLOC_FL_PUNCH_HOLE and FALLOC_FL_ZERO_RANGE. */
const ZEROING_MODES = 0x02 | 0x10;
const BLOCK_BYTES = 4096;
const MAX_DATA_BYTES = 1 << 20;
const HEADER_BYTES = 40;
const WRITE_HEADER_BYTES = 40;
const NOTHING = Buffer.alloc(0);

/** The disk behind the file system. A change or a sync gives false if it must be tried again later. */
export interface Backing {
  readonly sizeBytes: number;
  read(into: Buffer, offset: number): number;
  write(data: Buffer, offset: number): boolean;
  zero(offset: number, bytes: number): boolean;
  sync(): boolean;
}

/** Answers the requests on a FUSE connection whose root is a regular file of a fixed size. */
export class FuseFile {
  /** False once the file has been closed. It is opened only once. */
  isInUse = true;
  #postponed: Buffer[] = [];
  readonly #request = Buffer.allocUnsafe(MAX_DATA_BYTES + BLOCK_BYTES);
  readonly #data = Buffer.allocUnsafe(MAX_DATA_BYTES);

  constructor(
    private readonly fd: number,
    private readonly backing: Backing,
  ) {}

  get hasPostponed(): boolean {
    return this.#postponed.length > 0;
  }

  /** Answers or postpones the next request, if there is one. */
  serveNext(): void {
    const bytes = this.#unlessGone(() => readSync(this.fd, this.#request));
    if (!bytes) return;
    const request = this.#request.subarray(0, bytes);
    if (!this.#answer(request)) this.#postponed.push(Buffer.from(request));
  }

  retryPostponed(): void {
    this.#postponed = this.#postponed.filter((request) => !this.#answer(request));
  }

  #answer(request: Buffer): boolean {
    const opcode = request.readUInt32LE(4);
    if ([OP.forget, OP.batchForget, OP.interrupt].includes(opcode)) return true;
    let result: Buffer | number | undefined;
    try {
      result = this.#perform(opcode, request.subarray(HEADER_BYTES));
    } catch (error) {
      result = errnoOf(error);
    }
    if (result === undefined) return false;

    const [errno, body] = typeof result === "number" ? [result, NOTHING] : [0, result];
    const header = Buffer.allocUnsafe(16);
    header.writeUInt32LE(header.length + body.length, 0);
    header.writeInt32LE(-errno, 4);
    request.copy(header, 8, 8, 16);
    this.#unlessGone(() => writevSync(this.fd, [header, body]));
    return true;
  }

  /** Gives the reply's body, an errno, or nothing if the request must wait. */
  #perform(opcode: number, body: Buffer): Buffer | number | undefined {
    const { backing } = this;
    const wide = (at: number) => Number(body.readBigUInt64LE(at));
    switch (opcode) {
      case OP.read: {
        const data = this.#data.subarray(0, body.readUInt32LE(16));
        return data.subarray(0, backing.read(data, wide(8)));
      }
      case OP.write: {
        const data = body.subarray(WRITE_HEADER_BYTES);
        // A guest that has taken QEMU over must not be able to make the disk larger.
        if (wide(8) + data.length > backing.sizeBytes) return EINVAL;
        return backing.write(data, wide(8)) ? struct(8, { 0: data.length }) : undefined;
      }
      case OP.fallocate:
        if (!(body.readUInt32LE(24) & ZEROING_MODES)) return EOPNOTSUPP;
        if (wide(8) + wide(16) > backing.sizeBytes) return EINVAL;
        return backing.zero(wide(8), wide(16)) ? NOTHING : undefined;
      case OP.fsync:
        return backing.sync() ? NOTHING : undefined;
      case OP.init:
        // The last two are the most that one request carries, in bytes and in pages.
        return struct(64, {
          0: MAJOR,
          4: MINOR,
          12: INIT_FLAGS,
          20: MAX_DATA_BYTES,
          28: MAX_DATA_BYTES / BLOCK_BYTES,
        });
      case OP.getattr:
        return this.#attributes();
      case OP.statfs:
        // A loop device discards in blocks of this size.
        return struct(80, { 40: BLOCK_BYTES, 48: BLOCK_BYTES });
      case OP.open:
        return struct(16, { 8: FOPEN_DIRECT_IO });
      case OP.release:
        this.isInUse = false;
        return NOTHING;
      default:
        return ENOSYS;
    }
  }

  #attributes(): Buffer {
    const [validSeconds, inode, mode, links] = [86_400, 1, 0o100600, 1];
    const reply = struct(104, { 0: validSeconds, 16: inode, 76: mode, 80: links, 96: BLOCK_BYTES });
    reply.writeBigUInt64LE(BigInt(this.backing.sizeBytes), 24);
    return reply;
  }

  /** The kernel may have withdrawn a request, or ended the whole connection. */
  #unlessGone(transfer: () => number): number {
    try {
      return transfer();
    } catch (error) {
      if ([ENODEV, ECONNABORTED].includes(errnoOf(error))) this.isInUse = false;
      else if (![ENOENT, EINTR, EAGAIN].includes(errnoOf(error))) throw error;
      return 0;
    }
  }
}

/** The number of the error with which a system call failed. Any other failure counts as EIO. */
export function errnoOf(error: unknown): number {
  return -((error as NodeJS.ErrnoException).errno ?? -EIO);
}

/** A C structure of zeros, with 32-bit numbers at these offsets. */
function struct(bytes: number, fields: Record<number, number>): Buffer {
  const buffer = Buffer.alloc(bytes);
  for (const [at, value] of Object.entries(fields)) buffer.writeUInt32LE(value, Number(at));
  return buffer;
}
