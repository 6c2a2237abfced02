import type { Readable } from "node:stream";
import type { CallOptions, Connection } from "../../client/connection.js";
import { required } from "../../core/required.js";
import type { PathEntry } from "../../gen/barista/node/v1alpha1/folders_pb.js";
import type { StatPathResponse } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { wholeNumber } from "../whole-number.js";
import {
  type FileContent,
  type ReadFileOptions,
  type ReadOptions,
  readStream,
  readWhole,
  type WriteOptions,
  write,
} from "./content.js";
import type { Copied } from "./copy.js";
import { download } from "./download.js";
import {
  type ListFolderOptions,
  listEntries,
  type PathWatch,
  type WatchPathOptions,
  watchPath,
} from "./folders.js";
import { upload } from "./upload.js";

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
  /** Also removes a folder's contents. */
  recursive?: boolean;
}

/** The files of one instance. A stopped instance's can be read, but not changed or watched. */
export class InstanceFiles {
  readonly #connection: Connection;

  /** @internal Use `InstanceHandle.files`. */
  constructor(
    connection: Connection,
    private readonly id: string,
  ) {
    this.#connection = connection;
  }

  /** Describes a path, following symlinks. For a missing one, `exists` is false. */
  stat(path: string, { signal }: CallOptions = {}): Promise<StatPathResponse> {
    return this.#connection.rpc.statPath(
      { instanceId: this.id, path, allowStopped: true },
      { signal },
    );
  }

  /** Reads a file into memory. In every file call, a relative path starts at the workload's folder. */
  readFile(path: string, options: ReadFileOptions = {}): Promise<Buffer> {
    return readWhole(this.#connection, { instanceId: this.id, path }, options);
  }

  /** Reads a file of any size, only as fast as the stream is read. Destroying it ends the call. */
  createReadStream(path: string, options: ReadOptions = {}): Readable {
    return readStream(this.#connection, { instanceId: this.id, path }, options);
  }

  /** Creates or replaces a file, and returns its length. A failure leaves the old file intact. */
  writeFile(path: string, content: FileContent, options: WriteOptions = {}): Promise<number> {
    return write(this.#connection, { instanceId: this.id, path }, content, options);
  }

  /** Copies a local file or folder into the instance, as `barista cp` does. `DIR/.` means its contents. */
  upload(localPath: string, path: string, { signal }: CallOptions = {}): Promise<Copied> {
    return upload(this.#connection, localPath, { instanceId: this.id, path }, signal);
  }

  /** Copies a file or a folder out of the instance. It writes nothing outside `localPath`. */
  download(path: string, localPath: string, { signal }: CallOptions = {}): Promise<Copied> {
    return download(this.#connection, { instanceId: this.id, path }, localPath, signal);
  }

  /** Describes a path as `list` would, so a symlink is not followed. A missing one throws. */
  async describe(path: string, { signal }: CallOptions = {}): Promise<PathEntry> {
    const request = { instanceId: this.id, path, itself: true };
    let found: PathEntry | undefined;
    for await (const entry of listEntries(this.#connection, request, { signal })) found = entry;
    return required(found, "the path's entry");
  }

  /** Streams a folder's entries. A folder comes before its content. */
  list(path: string, options: ListFolderOptions = {}): AsyncGenerator<PathEntry> {
    return listEntries(this.#connection, { instanceId: this.id, path }, options);
  }

  /** Makes a folder. Returns false if one was there already. */
  async mkdir(path: string, { mode, parents, signal }: MkdirOptions = {}): Promise<boolean> {
    wholeNumber("mode", mode);
    const request = { instanceId: this.id, path, mode, parents };
    return (await this.#connection.rpc.makeDirectory(request, { signal })).created;
  }

  /** Makes a symlink at `path`. The arguments are in the order of `ln -s`. */
  async symlink(
    target: string,
    path: string,
    { replace, signal }: SymlinkOptions = {},
  ): Promise<void> {
    const request = { instanceId: this.id, path, target, replace };
    await this.#connection.rpc.makeSymlink(request, { signal });
  }

  /** Renames within one file system, and replaces a file or an empty folder. */
  async move(source: string, destination: string, { signal }: CallOptions = {}): Promise<void> {
    const request = { instanceId: this.id, source, destination };
    await this.#connection.rpc.movePath(request, { signal });
  }

  /** Removes a file, a symlink or a folder. Returns false if nothing was there. */
  async remove(path: string, { recursive, signal }: RemoveOptions = {}): Promise<boolean> {
    const request = { instanceId: this.id, path, recursive };
    return (await this.#connection.rpc.removePath(request, { signal })).removed;
  }

  /** Watches a folder, and resolves once the watch is in place. */
  watch(path: string, options: WatchPathOptions = {}): Promise<PathWatch> {
    return watchPath(this.#connection, { instanceId: this.id, path }, options);
  }
}
