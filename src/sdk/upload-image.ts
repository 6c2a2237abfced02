// Sends an image from this machine to a node that cannot read its files.
import { createReadStream } from "node:fs";
import { ulid } from "ulid";
import type { Connection } from "../client/connection.js";
import { type OperationOptions, untilDone } from "../client/operations.js";
import { CHUNK_BYTES } from "../core/chunks.js";
import { BaristaError, messageOf } from "../core/errors.js";
import type { LocalSource } from "../core/image-source.js";
import { ErrorReason, type Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import { outputOf } from "./output-of.js";

export async function uploadImage(
  connection: Connection,
  source: LocalSource,
  options: OperationOptions & { name?: string },
): Promise<Operation> {
  const { name, signal, idempotencyKey = ulid() } = options;
  let unreadable: unknown;
  async function* frames() {
    yield { frame: { case: "open", value: { image: source.name, name, idempotencyKey } } } as const;
    try {
      for await (const value of archiveOf(source))
        yield { frame: { case: "chunk", value } } as const;
    } catch (error) {
      unreadable = error;
      throw error;
    }
  }
  const accepted = await connection.rpc.uploadImage(frames(), { signal }).catch((error) => {
    if (!unreadable) throw error;
    const message = `${source.name} cannot be read on this machine (${messageOf(unreadable)}). Check its name.`;
    throw new BaristaError(ErrorReason.TEMPLATE_NOT_FOUND, message, { cause: unreadable });
  });
  return untilDone(connection, accepted, options);
}

function archiveOf({ name, path }: LocalSource): AsyncIterable<Buffer> {
  if (!path) return outputOf("docker", ["save", "--", name.slice(name.indexOf(":") + 1)]);
  // The node takes no links.
  if (name.startsWith("oci:"))
    return outputOf("tar", ["-chf", "-", "--hard-dereference", "-C", path, "."]);
  return createReadStream(path, { highWaterMark: CHUNK_BYTES });
}
