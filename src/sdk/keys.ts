import type { CallOptions, Connection } from "../client/connection.js";
import type { CreateKeyResponse, Grant, Key } from "../gen/barista/node/v1alpha1/projects_pb.js";
import { timestampOf } from "./policy.js";

export interface KeyOptions extends CallOptions {
  /** The default is the client's own. */
  project?: string;
  /** The default is a full key. */
  readOnly?: boolean;
  /** What it may do beyond its project's walls. The default is nothing. */
  grants?: Grant[];
  /** The default is never. */
  expiresAt?: Date | null;
}

/** The projects' keys. These calls are for the node's administrator. */
export class Keys {
  readonly #connection: Connection;

  /** @internal Use `Barista.keys`. */
  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** The reply's `token` is the key itself, which the node never shows again. */
  async create(name: string, options: KeyOptions = {}): Promise<CreateKeyResponse> {
    const { project, readOnly, grants, signal } = options;
    const expiresAt = timestampOf("The key's expiry", options.expiresAt);
    return this.#connection.rpc.createKey(
      { key: { name, project, readOnly, grants, expiresAt } },
      { signal },
    );
  }

  async list({ signal }: CallOptions = {}): Promise<Key[]> {
    return (await this.#connection.rpc.listKeys({}, { signal })).keys;
  }

  /** Revokes a key of the client's project, and ends the calls that it has open. */
  async remove(name: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#connection.rpc.deleteKey({ name }, { signal });
  }
}
