// The encoding of SFTP's version 3, which is what OpenSSH speaks.
import type { Stats } from "node:fs";

const HAS = { size: 1, owner: 2, mode: 4, times: 8 };

export interface Attributes {
  size?: number;
  owner?: [uid: number, gid: number];
  mode?: number;
  times?: [accessed: number, modified: number];
}

/** Reads a packet's fields in order. */
export class Fields {
  #at = 0;

  constructor(private readonly data: Buffer) {}

  uint32(): number {
    return this.#take(4).readUInt32BE();
  }

  uint64(): number {
    return Number(this.#take(8).readBigUInt64BE());
  }

  bytes(): Buffer {
    return this.#take(this.uint32());
  }

  attributes(): Attributes {
    const has = this.uint32();
    return {
      size: has & HAS.size ? this.uint64() : undefined,
      owner: has & HAS.owner ? [this.uint32(), this.uint32()] : undefined,
      mode: has & HAS.mode ? this.uint32() & 0o7777 : undefined,
      times: has & HAS.times ? [this.uint32(), this.uint32()] : undefined,
    };
  }

  #take(count: number): Buffer {
    this.#at += count;
    return this.data.subarray(this.#at - count, this.#at);
  }
}

/** A number is 32 bits wide, and a string or a buffer follows its length. */
export type Field = number | string | Buffer;

export function packet(type: number, fields: Field[]): Buffer {
  const parts = fields.flatMap((it) =>
    typeof it === "number" ? uint32(it) : [uint32(Buffer.byteLength(it)), Buffer.from(it)],
  );
  const length = parts.reduce((sum, part) => sum + part.length, 1);
  return Buffer.concat([uint32(length), Buffer.of(type), ...parts]);
}

export function attributesOf({ size, uid, gid, mode, atimeMs, mtimeMs }: Stats): Field[] {
  const all = HAS.size | HAS.owner | HAS.mode | HAS.times;
  return [all, size / 2 ** 32, size % 2 ** 32, uid, gid, mode, atimeMs / 1000, mtimeMs / 1000];
}

function uint32(value: number): Buffer {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32BE(value >>> 0);
  return bytes;
}
