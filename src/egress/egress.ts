import { create, type MessageInitShape } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { messageOf } from "../core/errors.js";
import {
  type InstanceRulesSchema,
  ProxySettingsSchema,
} from "../gen/barista/egress/v1/egress_pb.js";
import type { Destination } from "../gen/barista/node/v1alpha1/network_pb.js";
import { readIfPresent, remove, writeDurably } from "../host/files.js";
import { findProxies, kindOf, type ProxyProcess, startProxy } from "./proxy-process.js";
import { certificateIn, trustedByHost } from "./trust.js";

export type InstanceRules = MessageInitShape<typeof InstanceRulesSchema>;

export interface EgressOptions {
  nodeId: string;
  /** For the proxies' sockets. Only root may enter it. */
  folder: string;
  authorityPath: string;
  settings: MessageInitShape<typeof ProxySettingsSchema>;
  /** Is told why instances are cut off, or that they were. */
  warn(message: string): void;
}

/**
 * The node's side of the egress proxy. The proxy is started when the first instance needs it. One that an
 * earlier node left is kept if it is of the same kind, and otherwise serves its connections to their end.
 */
export class Egress {
  readonly #inTurn = pLimit(1);
  #rules: () => Promise<InstanceRules[]> = async () => [];
  /** What all proxies were last given, unless that has failed. */
  #sent: string | undefined;
  #current: ProxyProcess | undefined;
  #all: ProxyProcess[] | undefined;
  #authority: Promise<string> | undefined;
  #lastFailure = "";
  #isClosed = false;

  constructor(private readonly options: EgressOptions) {}

  /** The certificate that guests must trust, as PEM. */
  async authority(): Promise<string> {
    return certificateIn(this.options.authorityPath, await this.#authorityWithKey());
  }

  /**
   * Gives the proxy exactly these rules, which are read when it is their turn. It never rejects. A proxy
   * that does not take them is ended, which stops its traffic until `revive` has started another.
   */
  apply(rules: () => Promise<InstanceRules[]>): Promise<void> {
    this.#rules = rules;
    return this.#inTurn(() =>
      this.#configure().then(
        () => {
          this.#lastFailure = "";
        },
        (error) => this.#fail(messageOf(error)),
      ),
    );
  }

  /** Starts the proxy again if it has ended. */
  async revive(): Promise<void> {
    if (this.#current?.isAlive() === false || this.#lastFailure) await this.apply(this.#rules);
  }

  /** Ends the connections of a sandbox that no longer runs, so that their servers are not left waiting. */
  cut(instanceId: string): void {
    const request = { instanceId, beforeNs: process.hrtime.bigint() };
    for (const proxy of this.#all ?? [])
      if (proxy.isAlive()) proxy.client.cut(request).catch(() => {});
  }

  async destinationsOf(instanceId: string): Promise<Destination[]> {
    if (!this.#current?.isAlive()) return [];
    return (await this.#current.client.listConnections({ instanceId })).destinations;
  }

  /** The proxy stays for the sandboxes that run on, if there are any. */
  close(hasSandboxes: boolean): Promise<void> {
    return this.#inTurn(async () => {
      this.#isClosed = true;
      for (const proxy of this.#all ?? []) proxy[hasSandboxes ? "leave" : "kill"]();
      if (!hasSandboxes) await remove(this.options.folder);
    });
  }

  async #configure(): Promise<void> {
    if (this.#isClosed) return;
    const instances = await this.#rules();
    if (this.#current?.isAlive() === false) {
      this.options.warn(
        "the egress proxy ended, which cut its connections, and it is started again",
      );
      this.#current = undefined;
      this.#sent = undefined;
    }
    const text = JSON.stringify(instances);
    if (text === this.#sent) return;
    this.#sent = undefined;
    this.#all = (this.#all ?? (await findProxies(this.options.folder))).filter((it) =>
      it.isAlive(),
    );
    const successor =
      !this.#current && instances.length > 0 ? await this.#findOrStart(this.#all) : undefined;
    const current = successor ?? this.#current;
    const others = this.#all.filter((it) => it !== current);
    await current?.client.configure({ instances });
    for (const proxy of others) {
      const { client } = proxy;
      await client
        .configure({ instances })
        .then(() => client.retire({}))
        .catch(proxy.kill);
    }
    await successor?.client.listen({});
    this.#current = current;
    this.#sent = text;
  }

  async #findOrStart(all: ProxyProcess[]): Promise<ProxyProcess> {
    const { folder } = this.options;
    const [authority, trusted] = await Promise.all([this.#authorityWithKey(), trustedByHost()]);
    const settings = { ...create(ProxySettingsSchema, this.options.settings), authority, trusted };
    const kind = await kindOf(settings);
    for (const proxy of all.filter((it) => it.kind === kind)) {
      // One that has retired refuses this.
      if (await proxy.client.listen({}).catch(() => false)) return proxy;
    }
    const started = await startProxy(folder, settings, kind);
    all.push(started);
    return started;
  }

  #fail(why: string): void {
    for (const proxy of this.#all ?? []) proxy.kill();
    this.#current = undefined;
    this.#sent = undefined;
    if (why !== this.#lastFailure)
      this.options.warn(
        `instances with rules by name are cut off, because the egress proxy failed: ${why}`,
      );
    this.#lastFailure = why;
  }

  #authorityWithKey(): Promise<string> {
    const { authorityPath, nodeId } = this.options;
    this.#authority ??= (async () => {
      const stored = await readIfPresent(authorityPath);
      if (stored !== undefined) return stored;
      // Loading the library would slow the start of every node.
      const { makeAuthority } = await import("./authority.js");
      const made = await makeAuthority(`Barista node ${nodeId}`);
      await writeDurably(authorityPath, made);
      return made;
    })().catch((error) => {
      this.#authority = undefined;
      throw error;
    });
    return this.#authority;
  }
}
