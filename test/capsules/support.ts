import { createHash } from "node:crypto";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import { CapsuleContentSchema } from "../../src/gen/barista/journal/v1/journal_pb.js";
import {
  CapsuleManifestSchema,
  CapsuleObjectType,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";

const FIRST_LINE = "barista capsule\n";
const hashOf = (bytes: Uint8Array) => createHash("sha256").update(bytes).digest();

/** A capsule's file, taken apart as docs/internals/storage.md describes it. */
export function takeApart(file: Buffer) {
  const start = FIRST_LINE.length + 4 + 32;
  let at = start + file.readUInt32BE(FIRST_LINE.length);
  const manifest = fromBinary(CapsuleManifestSchema, file.subarray(start, at));
  const objects = manifest.objects.map((object) => {
    at += Number(object.length);
    return { ...object, data: file.subarray(at - Number(object.length), at) as Uint8Array };
  });
  const [metadata] = objects.filter(({ type }) => type === CapsuleObjectType.METADATA);
  const content = fromBinary(CapsuleContentSchema, metadata.data);

  /** The file again, with the changes that were made, and with checksums that fit them. */
  function* putTogether() {
    metadata.data = toBinary(CapsuleContentSchema, content);
    manifest.objects = objects.map(({ data, ...object }) => ({
      ...object,
      digest: `sha256:${hashOf(data).toString("hex")}`,
      length: BigInt(data.length),
    }));
    const bytes = toBinary(CapsuleManifestSchema, manifest);
    const length = Buffer.alloc(4);
    length.writeUInt32BE(bytes.length);
    yield* [
      Buffer.from(FIRST_LINE),
      length,
      hashOf(bytes),
      bytes,
      ...objects.map(({ data }) => data),
    ];
  }
  return { manifest, objects, content, putTogether };
}
