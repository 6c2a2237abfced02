// The layout of a bucket. docs/internals/fleet.md says why a collection never takes what an upload needs.
import { type DescMessage, fromBinary, type MessageShape, toBinary } from "@bufbuild/protobuf";
import { BaristaError } from "../core/errors.js";
import { newId } from "../core/ids.js";
import {
  type BackupPart,
  BackupPartSchema,
  type Head,
  HeadSchema,
} from "../gen/barista/journal/v1/bucket_pb.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { compressed, decompressed } from "../snapshots/pages/native.js";
import type { Objects } from "./s3.js";
import type { StoreKey } from "./store-key.js";

export const FLEET = "fleet";
const FIRST_GENERATION = "0";
const MAX_TRIES = 3;

/** The empty objects whose names say these things. Of each kind, the last counts. */
export type Mark = "generation" | "owner" | "key";

/** A number that sorts as a part of a name. */
export const sortable = (number: number | bigint) => String(number).padStart(15, "0");

export const subjectOf = (headName: string) => headName.split("/")[1] ?? "";

export const partsOf = ({ rest, snapshots }: Head) =>
  [rest, ...snapshots].flatMap((it) => it?.parts ?? []);

export const objectsOf = ({ files }: BackupPart) =>
  files.flatMap(({ segments, packs }) => [...segments, ...packs]);

/** A collection has begun since the upload did, and may remove what that has sent. */
export class Overtaken extends Error {
  constructor() {
    super("A collection of the bucket has overtaken the upload.");
  }
}

/** Runs an upload, and starts it again if a collection overtakes it. */
export async function againIfOvertaken(upload: () => Promise<void>): Promise<void> {
  for (let tries = 1; ; tries++) {
    try {
      return await upload();
    } catch (error) {
      if (!(error instanceof Overtaken) || tries === MAX_TRIES) throw error;
    }
  }
}

/** Compressed and encrypted objects, which never change. */
export class Bucket {
  constructor(
    readonly objects: Objects,
    readonly key: StoreKey,
    /** A lone node's id, or FLEET. Nobody else may write. */
    readonly owner: string,
  ) {}

  async put(name: string, plain: Uint8Array, signal: AbortSignal): Promise<void> {
    await this.objects.put(name, this.key.seal(name, await compressed(plain)), signal);
  }

  async find(name: string, signal: AbortSignal): Promise<Buffer | undefined> {
    const sealed = await this.objects.get(name, signal);
    return sealed && decompressed(this.key.open(name, sealed));
  }

  /** Likewise, but an object that is damaged counts as missing. */
  async findIntact(name: string, signal: AbortSignal): Promise<Buffer | undefined> {
    const sealed = await this.objects.get(name, signal);
    let opened: Buffer | undefined;
    try {
      opened = sealed && this.key.open(name, sealed);
    } catch {
      return undefined;
    }
    return opened && decompressed(opened);
  }

  async get(name: string, signal: AbortSignal): Promise<Buffer> {
    const plain = await this.find(name, signal);
    if (plain) return plain;
    throw unusable(
      `The bucket lacks the object ${name}. Put it back, as from the bucket's earlier versions.`,
    );
  }

  async message<Desc extends DescMessage>(
    schema: Desc,
    name: string,
    signal: AbortSignal,
  ): Promise<MessageShape<Desc> | undefined> {
    const plain = await this.find(name, signal);
    return plain && fromBinary(schema, plain);
  }

  async names(prefix: string, signal: AbortSignal): Promise<string[]> {
    const names = [];
    for await (const name of this.objects.list(prefix, signal)) names.push(name);
    return names;
  }

  /** Each is a number, a dash and a value. */
  async marks(signal: AbortSignal): Promise<Partial<Record<Mark, string>>> {
    return Object.fromEntries(
      (await this.names("marks/", signal)).map((name) => name.split("/").slice(1)),
    );
  }

  /** Writes a mark that comes after `last`, and gives it. */
  async addMark(
    kind: Mark,
    last: string | undefined,
    value: string,
    signal: AbortSignal,
  ): Promise<string> {
    const mark = `${sortable(Number.parseInt(last ?? "0", 10) + 1)}-${value}`;
    await this.objects.put(`marks/${kind}/${mark}`, new Uint8Array(), signal);
    return mark;
  }

  /** The generation under which to write. It throws unless this node may. */
  async generation(signal: AbortSignal): Promise<string> {
    const { generation = FIRST_GENERATION, owner } = await this.marks(signal);
    if (markValue(owner) === this.owner) return generation;
    if (!owner)
      throw unusable(
        "The bucket has been emptied. Restart the node, which then uploads what it has.",
      );
    throw unusable(
      `The bucket has been taken over by ${markValue(owner)}, so this node writes to it no more.`,
    );
  }

  /** Files of this identity that any node has sent, and that are safe for as long as the generation lasts. */
  findHint(generation: string, identity: string, signal: AbortSignal) {
    return this.message(
      BackupPartSchema,
      `hints/${generation}/${this.key.nameOf(identity)}`,
      signal,
    );
  }

  putHint(generation: string, part: BackupPart, signal: AbortSignal): Promise<void> {
    return this.put(
      `hints/${generation}/${this.key.nameOf(part.identity)}`,
      toBinary(BackupPartSchema, part),
      signal,
    );
  }

  /** Writes a head whose objects were sent or found in this generation, or throws Overtaken. */
  async publish(name: string, head: Head, generation: string, signal: AbortSignal): Promise<void> {
    const [claim, bytes] = [`claims/${newId()}`, toBinary(HeadSchema, head)];
    // A collection writes its mark and then reads the claims, so either it sees this one or this sees it.
    await this.put(claim, bytes, signal);
    const isInTime = (await this.generation(signal)) === generation;
    if (isInTime) await this.put(name, bytes, signal);
    await this.objects.delete(claim, signal);
    if (!isInTime) throw new Overtaken();
  }

  /** The subject's last head, if it has one. */
  async lastHead(
    subject: string,
    signal: AbortSignal,
  ): Promise<{ name: string; head: Head } | undefined> {
    for (let missing: string | undefined; ; ) {
      const name = (await this.names(`heads/${subject}/`, signal)).at(-1);
      if (!name) return undefined;
      if (name === missing)
        throw unusable(`The bucket lists ${name}, and does not have it. Check its server.`);
      const head = await this.message(HeadSchema, name, signal);
      if (head) return { name, head };
      missing = name;
    }
  }

  /** Removes the subject's heads that come before this one, or all of them. The last goes last. */
  async removeHeads(
    subject: string,
    before: string | undefined,
    signal: AbortSignal,
  ): Promise<void> {
    for (const name of await this.names(`heads/${subject}/`, signal))
      if (!before || name < before) await this.objects.delete(name, signal);
  }
}

export const markValue = (mark: string | undefined) => mark?.replace(/^\d+-/, "");

function unusable(message: string): BaristaError {
  return new BaristaError(ErrorReason.OBJECT_STORE_UNAVAILABLE, message);
}
