import type { Readable } from "node:stream";
import type { StatPathResponse } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { CallOptions, Connection } from "./connection.js";
import {
  type FileContent,
  type ReadFileOptions,
  type ReadOptions,
  readStream,
  readWhole,
  type WriteOptions,
  write,
} from "./files.js";

/** The files of one running instance. */
export class InstanceFiles {
  readonly #connection: Connection;

  /** @internal Use `InstanceHandle.files`. */
  constructor(
    connection: Connection,
    private readonly id: string,
  ) {
    this.#connection = connection;
  }

  /** Describes what a path leads to. For a missing one, `exists` is false. */
  stat(path: string, { signal }: CallOptions = {}): Promise<StatPathResponse> {
    const reply = this.#connection.rpc.statPath({ instanceId: this.id, path }, { signal });
    return this.#connection.call(reply);
  }

  /** Reads a file into memory. Here as in the other file calls, a relative path is the workload's. */
  readFile(path: string, options: ReadFileOptions = {}): Promise<Buffer> {
    return readWhole(this.#connection, { instanceId: this.id, path }, options);
  }

  /** Reads a file of any size, only as fast as the stream is read. Destroying it ends the call. */
  createReadStream(path: string, options: ReadOptions = {}): Readable {
    return readStream(this.#connection, { instanceId: this.id, path }, options);
  }

  /** Creates or replaces a file, and gives its length. After a failure the old file is whole. */
  writeFile(path: string, content: FileContent, options: WriteOptions = {}): Promise<number> {
    return write(this.#connection, { instanceId: this.id, path }, content, options);
  }
}
