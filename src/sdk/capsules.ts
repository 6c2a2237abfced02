import { createReadStream, createWriteStream } from "node:fs";
import { rename, rm, stat } from "node:fs/promises";
import type { Writable } from "node:stream";
import { pipeline } from "node:stream/promises";
import type { CallOptions, Connection } from "../client/connection.js";
import { type OperationOptions, perform } from "../client/operations.js";
import { CHUNK_BYTES } from "../core/chunks.js";
import { BaristaError } from "../core/errors.js";
import { newId } from "../core/ids.js";
import { type Capsule, ErrorReason, type Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import { locally } from "./files/copy.js";

export interface ExportOptions extends OperationOptions {
  /** Adds the files of the volumes that the source mounts. The default is false. */
  withVolumes?: boolean;
}

export interface ImportOptions extends OperationOptions {
  /** The default is the name that the instance had. */
  name?: string;
  /**
   * For an administrator, who vouches for the capsule: the host may run its programs, and the instance keeps
   * the ports, the ranges and the folders of the host that it had. The default is false.
   */
  trust?: boolean;
}

/** Carries sessions between nodes as files. A capsule is on a node only while it is being written or read. */
export class Capsules {
  readonly #connection: Connection;

  /** @internal Use `Barista.capsules`. */
  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** Writes an instance, a snapshot or a template to a stream, or to a file, which appears only once it is whole. */
  async export(
    source: string,
    to: string | Writable,
    options: ExportOptions = {},
  ): Promise<Operation> {
    const connection = this.#connection;
    const { withVolumes, signal } = options;
    const operation = await perform(connection, "exportCapsule", { source, withVolumes }, options);
    const { capsuleId } = operation;
    async function* chunks() {
      const frames = connection.stream(signal, (call) =>
        connection.rpc.downloadCapsule({ capsuleId }, call),
      );
      for await (const { data } of frames) yield data;
    }
    const written =
      typeof to === "string" ? writeWhole(to, chunks()) : pipeline(chunks(), to, { end: false });
    await written.finally(() => this.remove(capsuleId).catch(() => {}));
    return operation;
  }

  /** Makes an instance of a capsule. It is paused, or stopped if the capsule has no memory. */
  async import(
    from: string | AsyncIterable<Uint8Array>,
    options: ImportOptions = {},
  ): Promise<Operation> {
    const connection = this.#connection;
    const { name, trust, signal } = options;
    let unreadable: unknown;
    async function* frames() {
      try {
        for await (const chunk of typeof from === "string" ? createReadStream(from) : from) {
          for (let at = 0; at < chunk.length; at += CHUNK_BYTES)
            yield { data: chunk.subarray(at, at + CHUNK_BYTES) };
        }
      } catch (error) {
        unreadable = error;
        throw error;
      }
    }
    const { capsuleId, manifest } = await connection.rpc
      .uploadCapsule(frames(), { signal })
      .catch((error) =>
        unreadable
          ? locally("read", String(from), () => Promise.reject(unreadable))
          : Promise.reject(error),
      );
    try {
      return await perform(connection, "importCapsule", { manifest, name, trust }, options);
    } catch (error) {
      // Another import of the same file has ended in between, and removed it from the node.
      const isGone =
        error instanceof BaristaError && error.reason === ErrorReason.CAPSULE_NOT_FOUND;
      if (!isGone || typeof from !== "string") throw error;
      return await this.import(from, options);
    } finally {
      await this.remove(capsuleId).catch(() => {});
    }
  }

  /** Those that the node has, as after an export or an import whose client has died. */
  async list({ signal }: CallOptions = {}): Promise<Capsule[]> {
    return (await this.#connection.rpc.listCapsules({}, { signal })).capsules;
  }

  remove(capsuleId: string, options: OperationOptions = {}): Promise<Operation> {
    return perform(this.#connection, "deleteCapsule", { capsuleId }, options);
  }
}

/** An earlier backup of the same name stays until the new one is durable. A device or a pipe is only written to. */
function writeWhole(path: string, chunks: AsyncIterable<Uint8Array>): Promise<void> {
  return locally("write", path, async () => {
    const found = await stat(path).catch(() => undefined);
    if (found && !found.isFile()) return pipeline(chunks, createWriteStream(path));
    const draft = `${path}.${newId()}`;
    try {
      await pipeline(chunks, createWriteStream(draft, { flags: "wx", mode: 0o600, flush: true }));
      await rename(draft, path);
    } finally {
      await rm(draft, { force: true });
    }
  });
}
