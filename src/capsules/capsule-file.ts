// A capsule as one file: a first line, the manifest's length, its SHA-256, the manifest, and then each object.
import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import { CHUNK_BYTES } from "../core/chunks.js";
import { invalid } from "../core/errors.js";
import {
  type CapsuleManifest,
  CapsuleManifestSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { CapsuleRecord } from "../journal/records.js";
import type { CapsuleStore, Draft } from "./capsule-store.js";
import { checkManifest, damaged, MAX_MANIFEST_BYTES, parse } from "./manifest.js";
import type { Reader } from "./reader.js";

const FIRST_LINE = Buffer.from("barista capsule\n");
const HASH_BYTES = 32;

const hashOf = (bytes: Uint8Array) => createHash("sha256").update(bytes).digest();

/** It fails at the end of an object that has changed, so that no client takes a damaged backup for good. */
export async function* writeCapsule(
  store: Pick<CapsuleStore, "pathOf">,
  { capsule }: CapsuleRecord,
) {
  const manifest = toBinary(CapsuleManifestSchema, capsule.manifest);
  const length = Buffer.alloc(4);
  length.writeUInt32BE(manifest.length);
  yield Buffer.concat([FIRST_LINE, length, hashOf(manifest), manifest]);
  for (const object of capsule.manifest.objects) {
    const hash = createHash("sha256");
    for await (const chunk of createReadStream(store.pathOf(capsule, object), {
      highWaterMark: CHUNK_BYTES,
    })) {
      hash.update(chunk);
      yield chunk as Buffer;
    }
    if (`sha256:${hash.digest("hex")}` !== object.digest)
      throw damaged(`the node's copy of ${object.digest} has changed`);
  }
}

export async function readManifest(file: Reader): Promise<CapsuleManifest> {
  if (!FIRST_LINE.equals(await file.read(FIRST_LINE.length).catch(() => Buffer.alloc(0))))
    throw invalid(
      'That is not a capsule. Give a file from "barista export", and unpack it if it is compressed.',
    );
  const length = (await file.read(4)).readUInt32BE();
  if (length > MAX_MANIFEST_BYTES) throw damaged("its manifest is too large");
  const [hash, bytes] = [await file.read(HASH_BYTES), await file.read(length)];
  if (!hash.equals(hashOf(bytes))) throw damaged("its manifest does not match its checksum");
  const manifest = parse(() => fromBinary(CapsuleManifestSchema, bytes));
  checkManifest(manifest);
  return manifest;
}

export async function readObjects(
  file: Reader,
  { objects }: CapsuleManifest,
  draft: Draft,
): Promise<void> {
  for (const { digest, length, name } of objects) {
    const found = await draft.add(file.take(Number(length)));
    if (found.digest !== digest)
      throw damaged(`its object ${name || digest} does not match its checksum`);
  }
  if (!(await file.isAtEnd())) throw damaged("something follows its end");
}
