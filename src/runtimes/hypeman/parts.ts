import type { BundleStore } from "../../bundles/index.js";
import type { Copies } from "./copies.js";
import type { Owner } from "./owner.js";
import type { Records } from "./records.js";
import type { Vms } from "./vms.js";
import type { Volumes } from "./volumes.js";

/** What boots and snapshots work with. */
export interface Parts {
  owner: Owner;
  records: Records;
  vms: Vms;
  volumes: Volumes;
  copies: Copies;
  bundles: BundleStore;
}
