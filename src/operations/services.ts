import type { Logger } from "pino";
import type { Clock } from "../core/clock.js";
import type { ImageStore } from "../images/image-store.js";
import type { Journal } from "../journal/journal.js";
import type { Network } from "../network/network.js";
import type { SnapshotStore } from "../snapshots/snapshot-store.js";
import type { Sandboxes } from "./sandboxes.js";

/** The facts about this host that decide what may run on it. */
export interface Host {
  arch: string;
  cpuClass: string;
  cpus: number;
}

/** All that operations act on. */
export interface Services {
  host: Host;
  clock: Clock;
  log: Logger;
  journal: Journal;
  images: Pick<ImageStore, "get" | "pull">;
  snapshots: Pick<SnapshotStore, keyof SnapshotStore>;
  network: Pick<Network, "subnet" | "allow">;
  sandboxes: Sandboxes;
}
