import { posix, resolve } from "node:path";
import type { CallOptions, Connection } from "../client/connection.js";
import { type OperationOptions, perform } from "../client/operations.js";
import { withVolume } from "../client/volume-access.js";
import { invalid } from "../core/errors.js";
import type { Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Volume } from "../gen/barista/node/v1alpha1/volumes_pb.js";
import type { Copied } from "./files/copy.js";
import { InstanceFiles } from "./files/instance-files.js";
import { wholeBigInt } from "./whole-number.js";

export interface VolumeOptions extends OperationOptions {
  /** The default is 10 GiB. It takes room on the host only as it fills. */
  sizeMib?: number;
}

export type MountOptions = { path: string; readOnly?: boolean } & (
  | { volume: string }
  /** A folder of the node's host, for clients on its unix socket. */
  | { hostPath: string }
);

export function mountsOf(mounts: MountOptions[] = []) {
  return mounts.map((it) => ({
    path: it.path,
    readOnly: it.readOnly,
    source:
      "volume" in it
        ? ({ case: "volume", value: it.volume } as const)
        : ({ case: "hostPath", value: it.hostPath && resolve(it.hostPath) } as const),
  }));
}

/** The project's volumes. */
export class Volumes {
  readonly #connection: Connection;

  /** @internal Use `Barista.volumes`. */
  constructor(connection: Connection) {
    this.#connection = connection;
  }

  async create(name: string, options: VolumeOptions = {}): Promise<Operation> {
    const sizeMib = wholeBigInt("sizeMib", options.sizeMib);
    return perform(this.#connection, "createVolume", { name, sizeMib }, options);
  }

  async list({ signal }: CallOptions = {}): Promise<Volume[]> {
    return (await this.#connection.rpc.listVolumes({}, { signal })).volumes;
  }

  /** It fails while an instance mounts the volume. */
  remove(name: string, options: OperationOptions = {}): Promise<Operation> {
    return perform(this.#connection, "deleteVolume", { name }, options);
  }

  /** Copies a local file or folder to a path in the volume, as `files.upload` does. */
  upload(name: string, localPath: string, path = "/", options: CallOptions = {}): Promise<Copied> {
    return this.#withFiles(name, false, options, async (files, top) => {
      const copied = await files.upload(localPath, inside(top, path), options);
      return { ...copied, path: copied.path.slice(top.length) || "/" };
    });
  }

  download(
    name: string,
    path: string,
    localPath: string,
    options: CallOptions = {},
  ): Promise<Copied> {
    return this.#withFiles(name, true, options, (files, top) =>
      files.download(inside(top, path), localPath, options),
    );
  }

  async #withFiles<T>(
    name: string,
    readOnly: boolean,
    { signal }: CallOptions,
    work: (files: InstanceFiles, top: string) => Promise<T>,
  ): Promise<T> {
    if (!name.trim()) throw invalid("The volume's name is empty.");
    return withVolume(this.#connection, { name, readOnly, signal }, ({ instanceId, path }) =>
      work(new InstanceFiles(this.#connection, instanceId), path),
    );
  }
}

/** A last `/` or `/.` means something to a copy, so it stays. The top stands for what it holds. */
function inside(top: string, path: string): string {
  const below = posix.resolve("/", path);
  return below === "/" ? `${top}/.` : top + below + (/\/\.?$/.exec(path)?.[0] ?? "");
}
