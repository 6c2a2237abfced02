// Joins a node's parts to its bucket and its fleet.
import { readFileSync } from "node:fs";
import type { Socket } from "node:net";
import type { ConnectRouter } from "@connectrpc/connect";
import { routedService } from "../api/fleet/router.js";
import { describeNode } from "../api/hosts.js";
import { present } from "../api/listings.js";
import type { NodeInfoNeeds } from "../api/node-info.js";
import { Backups } from "../backups/backups.js";
import { recoverAll } from "../backups/recovery.js";
import type { Stores } from "../backups/stores.js";
import { isLoopback } from "../core/address.js";
import { Background } from "../core/background.js";
import { startDuties } from "../fleet/duties.js";
import { Fleet } from "../fleet/fleet.js";
import { Members } from "../fleet/members.js";
import { peerService } from "../fleet/peer-service.js";
import { Peers } from "../fleet/peers.js";
import { Registry } from "../fleet/registry.js";
import { SentForks } from "../fleet/sent-forks.js";
import { Peer } from "../gen/barista/fleet/v1/fleet_pb.js";
import { remove } from "../host/files.js";
import type { Verb } from "../instances/verb.js";
import type { Api } from "./api.js";
import { PEER_IDENTITY, type Store } from "./store.js";
import { RECOVERING, type StoreOptions } from "./store-options.js";
import type { NodeParts } from "./wiring.js";

const DEFAULT_LOST_AFTER_SECONDS = 10;
/** A node's free disk changes all the time, and each change would be a write to etcd. */
const DISK_STEP_MIB = 256n;

type Parts = Omit<NodeParts, "images" | "volumes"> &
  Pick<Stores, "images" | "bundles" | "volumes"> &
  NodeInfoNeeds & { file(name: string): string };

export interface Hosts {
  backups: Backups;
  /** Absent on a lone node. */
  member?: Membership;
  verbs: Verb[];
  start(): Promise<void>;
}

interface Membership {
  fleet: Fleet;
  route(local: Api["service"]): Api["service"];
  addPeerService(router: ConnectRouter): ConnectRouter;
  acceptor(api: Accept, gateway?: Accept): Accept;
}

type Accept = (socket: Socket) => void;

export async function joinHosts(
  parts: Parts,
  store: Store,
  options: StoreOptions,
  signal: AbortSignal,
): Promise<Hosts> {
  const { journal, clock, log, keys, addresses } = parts;
  const { bucket, rows } = store;
  const stores = { ...parts, bucket, rows, scratchDir: parts.file("transfers") };
  await remove(stores.scratchDir);
  const { offloadAfterMs = 0, backupEveryMs = 0 } = options;
  const backups = new Backups(stores, { offloadAfterMs, backupEveryMs });
  rows.onChange = async (path) => {
    const [table, project = "", name = ""] = path.split("/");
    if (table === "keys" && !rows.read().has(path)) keys.endCallsOf(project, name);
    if (table === "secrets") await addresses.updateFirewall();
    if (table === "templates") backups.noteTemplates();
    if (table === "files")
      await journal.degrade(
        "",
        `the fleet's ${project} has been replaced, and takes effect when this node restarts`,
      );
  };
  if (journal.read.setting(RECOVERING) && (await recoverAll(stores, backups, signal)))
    await journal.commit((tx) => tx.putSetting(RECOVERING, ""));

  const member = store.fleet && (await joinFleet(stores, store.fleet, backups, options));
  const verbs: Verb[] = [backups.offload, ...Object.values(member?.fleet.verbs ?? {})];
  async function start(): Promise<void> {
    const background = new Background(clock, log, signal);
    if (member) await startDuties(member.fleet, background);
    backups.start(background);
  }
  return { backups, member, verbs, start };
}

async function joinFleet(
  parts: Parts & Stores,
  { etcd, rowSync, checkStart }: NonNullable<Store["fleet"]>,
  backups: Backups,
  options: StoreOptions,
): Promise<Membership> {
  const { bucket, host, identity, journal } = parts;
  if (
    etcd.urls
      .map((it) => new URL(it))
      .some(({ protocol, hostname }) => protocol === "http:" && !isLoopback(hostname))
  )
    await journal.degrade(
      "",
      "etcd is reached without TLS, so whoever can reach it can take over every node: give https:// and --etcd-cert",
    );
  const lostAfterSeconds = options.lostAfter || DEFAULT_LOST_AFTER_SECONDS;
  const peers = new Peers(readFileSync(parts.file(PEER_IDENTITY), "utf8"));
  const fleet = new Fleet({
    ...{ ...parts, etcd, rowSync, checkStart, backups, peers, lostAfterSeconds },
    nodeId: identity.nodeId,
    cpuClass: host.cpuClass,
    registry: new Registry(etcd, bucket.key),
    sentForks: new SentForks(etcd),
    members: new Members(etcd, bucket.key, lostAfterSeconds),
    present: (record) => present(parts, record),
    async describe() {
      const self = await describeNode(parts, false);
      const room = self.info?.allocatableResources;
      if (room) room.diskMib -= room.diskMib % DISK_STEP_MIB;
      return self;
    },
  });
  const calls = peerService(parts, backups, fleet);
  return {
    fleet,
    route: (local) => routedService(local, fleet, calls),
    addPeerService: (router) => router.service(Peer, calls),
    acceptor: (api, gateway) =>
      peers.acceptor({ h2: api, ...(gateway && { "gateway-1": gateway, "gateway-2": gateway }) }),
  };
}
