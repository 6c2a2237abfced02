import type { Logger } from "pino";
import type { Capsules } from "../capsules/capsules.js";
import type { Clock } from "../core/clock.js";
import { HOLDING_STATES } from "../core/states.js";
import type { Egress } from "../egress/egress.js";
import { Engine } from "../engine/engine.js";
import { Ports } from "../gateway/ports.js";
import { EventType } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Room } from "../host/room.js";
import type { ImageStore } from "../images/image-store.js";
import type { MadeImages } from "../images/made-images.js";
import type { Uploads } from "../images/uploads.js";
import { Addresses } from "../instances/addresses.js";
import { Capacity } from "../instances/admission/capacity.js";
import { Custody } from "../instances/custody.js";
import type { Host } from "../instances/host.js";
import { Mediator } from "../instances/mediator.js";
import { Meter } from "../instances/meter.js";
import { OpenRequests } from "../instances/open-requests.js";
import { Rescues } from "../instances/rescue.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { SnapshotFiles } from "../instances/snapshot-catalog.js";
import { Standbys } from "../instances/standbys.js";
import { instanceTargets } from "../instances/target.js";
import { defineVerbs, type VerbOptions } from "../instances/verbs/index.js";
import type { Journal } from "../journal/journal.js";
import type { LogStore } from "../logs/log-store.js";
import type { Network } from "../network/network.js";
import { Keys } from "../projects/keys.js";
import { type KeyFile, SecretStore } from "../projects/secret-store.js";
import { Settings } from "../sleep/settings.js";
import { Uses } from "../sleep/uses.js";
import { Waker } from "../sleep/waker.js";
import type { Compactor } from "../snapshots/compactor.js";
import type { Verifier } from "../snapshots/verifier.js";
import type { VolumeStore } from "../volumes/volume-store.js";

/** What a node is built on. A simulation gives its own. */
export interface Foundations {
  host: Host;
  clock: Clock;
  log: Logger;
  journal: Journal;
  images: Pick<ImageStore, "get" | "pull" | "push" | "list" | "remove">;
  madeImages: Pick<MadeImages, keyof MadeImages>;
  volumes: Pick<VolumeStore, "create" | "hasFiles" | "remove" | "tidy">;
  capsules: Pick<Capsules, keyof Capsules>;
  snapshots: SnapshotFiles;
  compactor: Pick<Compactor, keyof Compactor>;
  verifier: Pick<Verifier, keyof Verifier>;
  logs: Pick<LogStore, keyof LogStore>;
  room: Room;
  /** Absent if no runtime has the `nodeNetwork` capability. */
  network?: Pick<Network, "subnet" | "allow" | "repair" | "regroup" | "recheckConnections">;
  /** Absent without a network. */
  egress?: Pick<Egress, "apply" | "cut" | "revive" | "destinationsOf">;
  keyFile: KeyFile;
  uploads: Pick<Uploads, "receive">;
  sandboxes: Sandboxes;
}

export interface WiringOptions extends VerbOptions {
  /** How many times over the node's memory may be promised to running instances. */
  overcommit: number;
}

/** Every part of a node. Only this folder knows them all. Each part declares the few that it needs. */
export type NodeParts = ReturnType<typeof wire>;

export function wire(foundations: Foundations, options: WiringOptions) {
  const { host, clock, log, journal, room, network, sandboxes } = foundations;
  const { read } = journal;
  const custody = new Custody();
  const engine = new Engine({
    journal,
    clock,
    log,
    targets: instanceTargets(read, sandboxes, custody),
  });
  const uses = new Uses(clock);
  const standbys = new Standbys(journal, sandboxes, engine);
  const secrets = new SecretStore(journal, foundations.keyFile);
  const mediator = new Mediator(journal, secrets, foundations.egress);
  const addresses = new Addresses(read, network, mediator, sandboxes, engine, standbys);
  const requests = new OpenRequests(clock);
  journal.on("event", ({ type, instanceId, state }) => {
    if (type !== EventType.STATE_CHANGED) return;
    foundations.logs.wakeReaders(instanceId);
    // A sandbox that has ended closes none of its connections.
    if (!HOLDING_STATES.includes(state)) requests.cutAll(instanceId);
  });
  // A wake that has let a request in may yet lose its sandbox, and go on as a cold boot.
  sandboxes.on("end", (instanceId) => requests.cutAll(instanceId));
  const parts = {
    ...foundations,
    engine,
    custody,
    uses,
    standbys,
    capacity: new Capacity(host, options.overcommit, read, sandboxes.runtimes, room, standbys),
    addresses,
    secrets,
    keys: new Keys(journal, clock),
    meter: new Meter(journal, sandboxes, clock),
    requests,
    ports: new Ports(journal, sandboxes),
    settings: new Settings({ journal, uses, sandboxes, addresses }),
  };
  const verbs = defineVerbs(parts, options);
  return { ...parts, verbs, waker: new Waker({ ...parts, verbs }), rescues: new Rescues(parts) };
}
