import type { Readable } from "node:stream";
import { required } from "../core/required.js";
import type { PathEntry } from "../gen/barista/node/v1alpha1/folders_pb.js";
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
import {
  type ListFolderOptions,
  listEntries,
  type PathWatch,
  type WatchPathOptions,
  watchPath,
} from "./folders.js";
import { wholeNumber } from "./whole-number.js";

export interface MkdirOptions extends CallOptions {
  /** Permission bits. The default is 0o755. */
  mode?: number;
  /** Also makes the folders that are missing above it. */
  parents?: boolean;
}

export interface SymlinkOptions extends CallOptions {
  /** Replaces anything but a folder. */
  replace?: boolean;
}

export interface RemoveOptions extends CallOptions {
  /** Also removes what a folder holds. */
  recursive?: boolean;
}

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

  /** Describes a path as `list` would, so a symlink is not followed. A missing one throws. */
  async describe(path: string, { signal }: CallOptions = {}): Promise<PathEntry> {
    const request = { instanceId: this.id, path, itself: true };
    let found: PathEntry | undefined;
    for await (const entry of listEntries(this.#connection, request, { signal })) found = entry;
    return required(found, "the path's entry");
  }

  /** Gives what a folder holds, only as fast as it is read. A folder comes before its content. */
  list(path: string, options: ListFolderOptions = {}): AsyncGenerator<PathEntry> {
    return listEntries(this.#connection, { instanceId: this.id, path }, options);
  }

  /** Makes a folder. Gives false if one was there already. */
  async mkdir(path: string, { mode, parents, signal }: MkdirOptions = {}): Promise<boolean> {
    wholeNumber("mode", mode);
    const request = { instanceId: this.id, path, mode, parents };
    const reply = this.#connection.rpc.makeDirectory(request, { signal });
    return (await this.#connection.call(reply)).created;
  }

  /** Makes a symlink at `path`. The arguments are in the order of `ln -s`. */
  async symlink(
    target: string,
    path: string,
    { replace, signal }: SymlinkOptions = {},
  ): Promise<void> {
    const request = { instanceId: this.id, path, target, replace };
    await this.#connection.call(this.#connection.rpc.makeSymlink(request, { signal }));
  }

  /** Renames within one file system, and replaces a file or an empty folder. */
  async move(source: string, destination: string, { signal }: CallOptions = {}): Promise<void> {
    const request = { instanceId: this.id, source, destination };
    await this.#connection.call(this.#connection.rpc.movePath(request, { signal }));
  }

  /** Removes a file, a symlink or a folder. Gives false if nothing was there. */
  async remove(path: string, { recursive, signal }: RemoveOptions = {}): Promise<boolean> {
    const request = { instanceId: this.id, path, recursive };
    const reply = this.#connection.rpc.removePath(request, { signal });
    return (await this.#connection.call(reply)).removed;
  }

  /** Watches a folder, and resolves once the watch is in place. */
  watch(path: string, options: WatchPathOptions = {}): Promise<PathWatch> {
    return watchPath(this.#connection, { instanceId: this.id, path }, options);
  }
}
