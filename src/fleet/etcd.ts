// The few calls of etcd that a fleet needs, over its gRPC API.
import { readFileSync } from "node:fs";
import { type Client, Code, ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";
import { formatAddress, parseAddress, usesTls } from "../core/address.js";
import { BaristaError, invalid, messageOf } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Compare_CompareTarget, type KeyValue, KV, Lease } from "../gen/etcd/etcd_pb.js";
import { PageBounds } from "./page-bounds.js";

const TIMEOUT_MS = 3000;
/** etcd allows 128 operations in a transaction. */
const MAX_READS = 100;
/** These say that a request is too large, or etcd too full. The member is well. */
const REFUSALS = [Code.InvalidArgument, Code.ResourceExhausted];

export interface EtcdOptions {
  /** The URLs of its members. */
  etcd: string[];
  /** PEM files: the authority that has signed etcd's certificate, and this node's certificate and key. */
  etcdCa?: string;
  etcdCert?: string;
  etcdKey?: string;
}

export interface Pair {
  key: string;
  value: Uint8Array;
  /** That of the key's last change. */
  revision: bigint;
}

/** Each key must have this revision. 0 means that it is absent. */
export type Conditions = [key: string, revision: bigint][];
/** Without a value, the key is deleted. */
export type Changes = [key: string, value?: Uint8Array, lease?: bigint][];

export interface KeyValues {
  get(keys: string[]): Promise<(Pair | undefined)[]>;
  /** Up to `limit` keys that begin so, in order. */
  range(prefix: string, limit: number, after?: string): Promise<Pair[]>;
  /** Gives the new revision, or nothing if a condition is not met. After a failure it may yet take effect. */
  commit(conditions: Conditions, changes: Changes): Promise<bigint | undefined>;
}

export async function* allIn(store: KeyValues, prefix: string): AsyncGenerator<Pair> {
  for (let after: string | undefined; ; ) {
    const page = await store.range(prefix, 1000, after);
    yield* page;
    after = page[999]?.key;
    if (!after) return;
  }
}

interface Endpoint {
  kv: Client<typeof KV>;
  lease: Client<typeof Lease>;
  sessions: Http2SessionManager;
}

export class Etcd implements KeyValues {
  readonly urls: string[];
  /** Whether the last call had an answer. */
  isReachable = true;
  /** Must pass before the first write, and again after any break, during which etcd may have been replaced. */
  beforeWrites = async (): Promise<void> => {};
  #mayWrite = false;
  /** The first is the one in use. */
  readonly #endpoints: Endpoint[];
  readonly #bounds = new PageBounds();

  constructor(
    options: EtcdOptions,
    /** Comes before every key. */
    private readonly root: string,
  ) {
    const [ca, cert, key] = [options.etcdCa, options.etcdCert, options.etcdKey].map(readPem);
    if (!cert !== !key) throw invalid("Give --etcd-cert and --etcd-key together.");
    this.urls = options.etcd
      .flatMap((it) => it.split(","))
      .filter((it) => it.trim())
      .map((text) => {
        const address = parseAddress(text);
        if ("path" in address)
          throw invalid("--etcd takes URLs such as https://etcd.example.com:2379.");
        return formatAddress({ ...address, scheme: usesTls(address) ? "https" : "http" });
      });
    this.#endpoints = this.urls.map((baseUrl) => {
      const sessions = new Http2SessionManager(baseUrl, undefined, { ca, cert, key });
      const transport = createGrpcTransport({
        baseUrl,
        sessionManager: sessions,
        defaultTimeoutMs: TIMEOUT_MS,
        acceptCompression: [],
      });
      return { kv: createClient(KV, transport), lease: createClient(Lease, transport), sessions };
    });
  }

  async get(keys: string[]): Promise<(Pair | undefined)[]> {
    const pairs = [];
    for (let at = 0; at < keys.length; at += MAX_READS) {
      const success = keys.slice(at, at + MAX_READS).map((key) => ({
        request: { case: "requestRange", value: { key: this.#key(key) } } as const,
      }));
      const { responses } = await this.#call(({ kv }) => kv.txn({ success }));
      pairs.push(...responses.map(({ responseRange }) => responseRange?.kvs.map(this.#pairOf)[0]));
    }
    return pairs;
  }

  async range(prefix: string, limit: number, after?: string): Promise<Pair[]> {
    const pairs: Pair[] = [];
    let key = this.#key(after ? `${after}\0` : prefix);
    for (const stem of this.#bounds.stems(prefix, after)) {
      const rangeEnd = Buffer.concat([this.#key(stem), Buffer.of(255)]);
      const request = { key, rangeEnd, limit: BigInt(limit - pairs.length) };
      pairs.push(...(await this.#call(({ kv }) => kv.range(request))).kvs.map(this.#pairOf));
      if (pairs.length === limit) break;
      key = rangeEnd;
    }
    this.#bounds.note(
      prefix,
      after,
      pairs.map((it) => it.key),
      limit,
    );
    return pairs;
  }

  async commit(conditions: Conditions, changes: Changes): Promise<bigint | undefined> {
    if (!this.#mayWrite) await this.beforeWrites();
    this.#mayWrite = true;
    const compare = conditions.map(([key, modRevision]) => ({
      target: Compare_CompareTarget.MOD,
      key: this.#key(key),
      modRevision,
    }));
    const success = changes.map(([name, value, lease]) => {
      const key = this.#key(name);
      return {
        request: value
          ? ({ case: "requestPut", value: { key, value, lease } } as const)
          : ({ case: "requestDeleteRange", value: { key } } as const),
      };
    });
    const { succeeded, header } = await this.#call(({ kv }) => kv.txn({ compare, success }));
    return succeeded ? header?.revision : undefined;
  }

  async grantLease(seconds: number): Promise<bigint> {
    return (await this.#call(({ lease }) => lease.leaseGrant({ ttl: BigInt(seconds) }))).id;
  }

  /** Gives false if the lease has ended. */
  renewLease(id: bigint): Promise<boolean> {
    async function* one() {
      yield { id };
    }
    return this.#call(async ({ lease }) => {
      let isAlive = false;
      for await (const { ttl } of lease.leaseKeepAlive(one())) isAlive = ttl > 0n;
      this.#mayWrite &&= isAlive;
      return isAlive;
    });
  }

  close(): void {
    for (const { sessions } of this.#endpoints) sessions.abort();
  }

  /** Tries each member. A transaction that is sent twice fails its conditions, which its caller then reads anew. */
  async #call<T>(work: (endpoint: Endpoint) => Promise<T>): Promise<T> {
    let failure: unknown;
    for (const endpoint of [...this.#endpoints]) {
      try {
        const result = await work(endpoint);
        this.isReachable = true;
        return result;
      } catch (error) {
        if (REFUSALS.includes(ConnectError.from(error).code)) throw this.#unusable(error);
        failure = error;
        this.#mayWrite = false;
        // A connection across a broken network would otherwise be tried for minutes.
        endpoint.sessions.abort();
        if (this.#endpoints[0] === endpoint) this.#endpoints.push(...this.#endpoints.splice(0, 1));
      }
    }
    this.isReachable = false;
    throw this.#unusable(failure);
  }

  #unusable(failure: unknown): BaristaError {
    const message = `etcd at ${this.urls.join(", ")} cannot be used (${messageOf(failure)}). Running instances go on. Check etcd, and try again.`;
    return new BaristaError(ErrorReason.FLEET_UNAVAILABLE, message);
  }

  #key(name: string): Buffer {
    return Buffer.from(this.root + name);
  }

  readonly #pairOf = ({ key, value, modRevision }: KeyValue): Pair => ({
    key: Buffer.from(key).toString().slice(this.root.length),
    value,
    revision: modRevision,
  });
}

function readPem(path: string | undefined): Buffer | undefined {
  try {
    return path === undefined ? undefined : readFileSync(path);
  } catch (error) {
    throw invalid(`${path} cannot be read (${messageOf(error)}). Check the path.`);
  }
}
