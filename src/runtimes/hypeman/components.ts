import type { BundleStore } from "../../bundles/index.js";
import type { Copies } from "./copies.js";
import type { Owner } from "./owner.js";
import type { Records } from "./records.js";
import type { Vms } from "./vms.js";
import type { Volumes } from "./volumes.js";

/** The objects that the runtime shares with its boots and its snapshots. */
export interface Components {
  owner: Owner;
  records: Records;
  vms: Vms;
  volumes: Volumes;
  copies: Copies;
  bundles: BundleStore;
}
