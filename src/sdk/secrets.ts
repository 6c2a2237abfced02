import type { CallOptions, Connection } from "../client/connection.js";
import type { Secret } from "../gen/barista/node/v1alpha1/network_pb.js";

export interface SecretOptions extends CallOptions {
  /** The only hosts that are sent the value. The default is those of the secret that is replaced. */
  domains?: string[];
}

/** The project's secrets. No call returns a value, and each change takes effect at once. */
export class Secrets {
  readonly #connection: Connection;

  /** @internal Use `Barista.secrets`. */
  constructor(connection: Connection) {
    this.#connection = connection;
  }

  set(name: string, value: string, { domains, signal }: SecretOptions = {}): Promise<Secret> {
    return this.#connection.rpc.setSecret({ name, value, domains }, { signal });
  }

  async list({ signal }: CallOptions = {}): Promise<Secret[]> {
    return (await this.#connection.rpc.listSecrets({}, { signal })).secrets;
  }

  async remove(name: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#connection.rpc.deleteSecret({ name }, { signal });
  }
}
