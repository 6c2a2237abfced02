import type { Logger } from "pino";
import type { Clock } from "../core/clock.js";
import type { ImageStore } from "../images/image-store.js";
import type { Journal } from "../journal/journal.js";
import type { LogStore } from "../logs/log-store.js";
import type { Network } from "../network/network.js";
import type { Compactor } from "../snapshots/compactor.js";
import type { SnapshotStore } from "../snapshots/snapshot-store.js";
import type { Verifier } from "../snapshots/verifier.js";
import type { Activity } from "./activity.js";
import type { Capacity } from "./admission/capacity.js";
import type { Requests } from "./requests.js";
import type { Sandboxes } from "./sandboxes.js";

/** The facts about this host that decide what may run on it. */
export interface Host {
  arch: string;
  cpuClass: string;
  cpus: number;
  /** The memory that the node may give out, before overcommit. */
  memMib: number;
}

/** All that operations act on. */
export interface Services {
  host: Host;
  clock: Clock;
  log: Logger;
  journal: Journal;
  images: Pick<ImageStore, "get" | "pull" | "list" | "remove">;
  snapshots: Pick<SnapshotStore, keyof SnapshotStore>;
  compactor: Pick<Compactor, keyof Compactor>;
  verifier: Pick<Verifier, keyof Verifier>;
  logs: Pick<LogStore, keyof LogStore>;
  /** Absent if no runtime has the `nodeNetwork` capability. */
  network?: Pick<Network, "subnet" | "allow" | "repair">;
  sandboxes: Sandboxes;
  capacity: Capacity;
  activity: Activity;
  requests: Requests;
  /** How many of the snapshots that the node makes unasked are kept for each instance. */
  keptAutomaticSnapshots: number;
}
