import { createHash } from "node:crypto";
import { writeFileSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import pLimit from "p-limit";
import { hasErrno, invalid, messageOf } from "../core/errors.js";
import { HOST_NAME } from "../core/guest-layout.js";
import { Netlink, type Request } from "../host/netlink.js";
import { findProgram, missingProgram, run } from "../host/programs.js";
import {
  type Connection,
  forgetConnections,
  listConnections,
  renderConnectionLimits,
} from "./connections.js";
import { renderFirewall } from "./firewall.js";
import type { Grant } from "./firewall-grants.js";
import { Helper } from "./helper/helper.js";
import { INNER_ADDRESS, INNER_GATEWAY } from "./inner-addresses.js";
import { IptablesExceptions } from "./iptables.js";
import { linkGroup } from "./link-group.js";
import { probe } from "./probes.js";
import { numberOf } from "./range.js";
import * as requests from "./requests.js";
import { NODE_ADDRESSES, type Subnet } from "./subnet.js";
import { type Link, renderTranslations } from "./translation.js";

// Each link has two ends and nothing else on it, so all links can use the same pair.
export const HOST_MAC = "02:ba:00:00:00:01";
export const GUEST_MAC = "02:ba:00:00:00:02";

const GUEST_LINK = "eth0";

/** This comes before any change to the host, so that one that cannot have a network keeps no part of it. */
export async function checkNetworkPrograms(): Promise<void> {
  // Its first use is in a pause, which is too late to find out.
  if (!findProgram("conntrack")) throw missingProgram("conntrack");
  await run("nft", ["list", "tables"]);
}

/** The node's network: one routed link for each sandbox, behind one nftables table. */
export class Network {
  readonly table: string;
  readonly linkPrefix: string;
  readonly #inTurn = pLimit(1);
  /** The links that have rules of their own (translation.ts), by their names. */
  readonly #translated = new Map<string, Link>();
  /** The script that made each of the node's tables, by the table's family and name. */
  readonly #scripts = new Map<string, string>();
  #iptables?: IptablesExceptions;
  #helper?: Helper;

  constructor(
    nodeId: string,
    readonly subnet: Subnet,
    /** Whether the instance at this address may do all that one without a policy may. */
    private readonly isUnrestricted: (address: string) => boolean = () => false,
  ) {
    this.table = `barista_${nodeId}`;
    // A link's name has room for 15 characters, too few for the node's id.
    this.linkPrefix = `bar${createHash("sha256").update(nodeId).digest("hex").slice(0, 8)}`;
  }

  /** Takes the gateway's address, which only one node on a host can do, and says whether it is ours. */
  async claim(): Promise<boolean> {
    const { gateway } = this.subnet;
    const label = `lo:${this.linkPrefix}`;
    await ip([`address add ${gateway} dev lo label ${label}`]).catch((error) => {
      if (!/File exists|already assigned/.test(messageOf(error))) throw error;
    });
    return (await ip([`address show dev lo to ${gateway}`])).includes(label);
  }

  /** `links` are those that may be there already. `warn` is told if iptables refuses a rule. */
  async up(links: Link[], warn: (error: string) => void): Promise<void> {
    if (!(await this.claim())) {
      throw invalid(
        `Another node on this host uses ${this.subnet.cidr}. Stop it. If it is gone, run: ip address delete ${this.subnet.gateway}/32 dev lo`,
      );
    }
    const addresses = this.#nodeAddresses()
      .slice(1)
      .map((address) => `address replace ${address} dev lo`);
    // The route keeps packets for a paused instance from leaving by the default route.
    await ip([...addresses, `route replace unreachable ${this.subnet.cidr}`]);
    await writeFile("/proc/sys/net/ipv4/ip_forward", "1");
    const limits = `${this.table}_limits`;
    await this.addTable(limits, renderConnectionLimits(limits, this.linkPrefix));
    for (const link of links) this.#register(link);
    await this.#loadTranslations();
    this.#iptables = new IptablesExceptions(this.linkPrefix, warn);
    await this.#iptables.start();
  }

  /**
   * Gives guests DNS, through these resolvers or else the host's, and has the walls fail closed. It
   * comes after `allow`, since from here on no packet of a guest passes without the walls.
   */
  async startHelper(resolvers: string[], warn: (message: string) => void): Promise<void> {
    const { table, linkPrefix, subnet } = this;
    const { cidr, gateway } = subnet;
    this.#helper = new Helper({ table, linkPrefix, cidr, gateway, resolvers }, warn);
    await this.#helper.start();
  }

  /** Stops looking after the host, and leaves all in place for the sandboxes that run on. */
  async leave(): Promise<void> {
    this.#helper?.leave();
    await this.#iptables?.stop();
  }

  /** Removes what `up` and `allow` made. Only a node with no sandboxes may do this. */
  async down(): Promise<void> {
    await Promise.all([this.#helper?.end(), this.#iptables?.remove()]);
    const addresses = this.#nodeAddresses().map((address) => `address delete ${address} dev lo`);
    await ip([...addresses, `route delete unreachable ${this.subnet.cidr}`]);
    // Adding a table first makes its deletion succeed if it is already gone.
    const tables = [...this.#scripts.keys()];
    await nft(lines(tables.flatMap((name) => [`add table ${name}`, `delete table ${name}`])));
  }

  /** Puts the walls in place, with exactly these openings. They are read when it is their turn. */
  allow(grants: () => Grant[]): Promise<void> {
    return this.#inTurn(async () => {
      const { table, linkPrefix, subnet } = this;
      const script = renderFirewall({ table, linkPrefix, subnet, grants: grants() });
      await this.#load(`inet ${table}`, script);
    });
  }

  /** Brings a link's group in line with its instance's policy, and says whether there is such a link. */
  regroup(link: Link): Promise<boolean> {
    return Netlink.with("route", undefined, (host) => this.#setGroup(host, link)).then(
      () => true,
      (error) => (hasErrno(error, "ENODEV") ? false : Promise.reject(error)),
    );
  }

  /** Has the firewall reset the connections that it no longer allows. An idle one would not notice. */
  async recheckConnections(link: Link): Promise<void> {
    const connections = await listConnections(link.address);
    // The sandbox may end meanwhile, and its connections with it.
    await this.probe(link, connections, new AbortController().signal).catch(() => {});
  }

  /** Makes a further table, which is repaired and removed with the node's own. */
  addTable(name: string, script: string): Promise<void> {
    return this.#load(`inet ${name}`, script);
  }

  /** Makes sure of the rules that a link needs before its guest runs. */
  async guard(link: Link): Promise<void> {
    if (this.#register(link)) await this.#loadTranslations();
    await this.repair();
  }

  /** Puts back the tables that are gone, and names them. Reloading a host's firewall often removes all. */
  repair(): Promise<string[]> {
    return this.#inTurn(async () => {
      if (this.#scripts.size === 0) return [];
      const missing = await missingTables([...this.#scripts.keys()]);
      for (const [name, script] of this.#scripts) if (missing.includes(name)) await nft(script);
      return missing;
    });
  }

  linkName(address: string): string {
    const [, , high, low] = address.split(".").map(Number);
    return this.linkPrefix + Buffer.of(high ?? 0, low ?? 0).toString("hex");
  }

  /** The gateway of a guest that knows itself by this address. */
  gatewayOf(guestAddress: string): string {
    return guestAddress === INNER_ADDRESS ? INNER_GATEWAY : this.subnet.gateway;
  }

  /** Joins a sandbox's network namespace, which has this descriptor, to the host's. */
  async connectNamespace(link: Link, namespaceFd: number): Promise<void> {
    const gateway = this.gatewayOf(link.guestAddress);
    // udev would replace an address that the link was not made with.
    const hostEnd = { name: this.linkName(link.address), mac: HOST_MAC };
    const guestEnd = { name: GUEST_LINK, mac: GUEST_MAC };
    await this.#connectHostEnd(link, requests.addVeth(hostEnd, guestEnd, namespaceFd));
    await Netlink.with("route", namespaceFd, async (guest) => {
      const index = guest.indexOf(GUEST_LINK);
      await guest.ask(
        requests.raise("lo"),
        requests.forgoIpv6(GUEST_LINK),
        requests.addAddress(index, link.guestAddress),
        requests.raise(GUEST_LINK),
        requests.routeTo(index, gateway),
        requests.routeAllVia(index, gateway),
        requests.fixNeighbour(index, gateway, HOST_MAC),
      );
    });
  }

  /** Makes the host's end of a link out of the tap device that has the link's name. */
  connectTap(link: Link): Promise<void> {
    // If udev looked in the instant before the tap had its address, it has put its own there since.
    return this.#connectHostEnd(link, requests.setMac(this.linkName(link.address), HOST_MAC));
  }

  /** A link also goes with its namespace, but only some time later, when a resume may need its name. */
  async removeLink(link: string): Promise<void> {
    await ip([`link delete ${link}`]).catch((error) => {
      if (!/Cannot find device|No such device/.test(messageOf(error))) throw error;
    });
    if (this.#translated.delete(link)) await this.#loadTranslations();
    const ending = Buffer.from(link.slice(this.linkPrefix.length), "hex");
    await forgetConnections([...this.subnet.gateway.split(".", 2), ...ending].join("."));
  }

  /** Has those of a guest's connections reset that the host no longer knows. */
  probe({ address, guestAddress }: Link, connections: Connection[], signal: AbortSignal) {
    return probe(
      { link: this.linkName(address), mac: GUEST_MAC, guestAddress },
      connections,
      signal,
    );
  }

  /** The files that tell a guest its name and where to look up others. */
  guestFiles(hostname: string, guestAddress: string): Record<string, string> {
    const gateway = this.gatewayOf(guestAddress);
    return {
      "/etc/hostname": lines([hostname]),
      "/etc/resolv.conf": lines([`nameserver ${gateway}`]),
      "/etc/hosts": lines([
        "127.0.0.1 localhost",
        "::1 localhost",
        `${guestAddress} ${hostname}`,
        `${gateway} ${HOST_NAME}`,
      ]),
    };
  }

  /** Records whether the link needs rules of its own, and returns whether the rules must change. */
  #register({ address, guestAddress }: Link): boolean {
    const name = this.linkName(address);
    if ([INNER_ADDRESS, address].includes(guestAddress)) return this.#translated.delete(name);
    this.#translated.set(name, { address, guestAddress });
    return true;
  }

  #loadTranslations(): Promise<void> {
    const table = `${this.table}_forks`;
    return this.#inTurn(() =>
      this.#load(`ip ${table}`, renderTranslations(table, this.#translated)),
    );
  }

  async #load(table: string, script: string): Promise<void> {
    if (script !== this.#scripts.get(table)) await nft(script);
    this.#scripts.set(table, script);
  }

  /** After `first`, the link is there and has its hardware address. */
  async #connectHostEnd({ address, guestAddress }: Link, first: Request): Promise<void> {
    const name = this.linkName(address);
    await Netlink.with("route", undefined, async (host) => {
      await host.ask(first);
      const index = host.indexOf(name);
      await this.#setGroup(host, { address, guestAddress });
      await host.ask(
        requests.forgoIpv6(name),
        requests.raise(name),
        requests.routeTo(index, address, this.subnet.gateway),
        // Fixed neighbours spare the first packet after a resume an ARP exchange.
        requests.fixNeighbour(index, guestAddress, GUEST_MAC),
      );
    });
    // This lets the firewall redirect the link's packets to the host's loopback.
    writeFileSync(`/proc/sys/net/ipv4/conf/${name}/route_localnet`, "1");
  }

  /** A policy may change meanwhile, and whoever changes it may find no link yet. */
  async #setGroup(host: Netlink, { address, guestAddress }: Link): Promise<void> {
    const position = numberOf(address) % this.subnet.range.size;
    for (let set = 0; ; ) {
      const group = linkGroup(
        position,
        !this.isUnrestricted(address),
        guestAddress === INNER_ADDRESS,
      );
      if (group === set) return;
      await host.ask(requests.setGroup(this.linkName(address), group));
      set = group;
    }
  }

  #nodeAddresses(): string[] {
    return Array.from({ length: NODE_ADDRESSES }, (_, n) => this.subnet.address(n + 1));
  }
}

function missingTables(tables: string[]): Promise<string[]> {
  return Netlink.with("netfilter", undefined, async (netfilter) => {
    const missing: string[] = [];
    for (const table of tables) {
      await netfilter.ask(requests.findTable(table)).catch((error) => {
        if (!hasErrno(error, "ENOENT")) throw error;
        missing.push(table);
      });
    }
    return missing;
  });
}

const lines = (list: string[]) => list.map((line) => `${line}\n`).join("");
const ip = (commands: string[]) => run("ip", ["-batch", "-"], { input: lines(commands) });
const nft = (script: string) => run("nft", ["-f", "-"], { input: script });
