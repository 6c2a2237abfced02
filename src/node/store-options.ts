// What a node must know of buckets and fleets even if it has neither, and so loads none of their code.
import { parseAddress } from "../core/address.js";
import { invalid } from "../core/errors.js";
import { EXISTING_STATES } from "../core/states.js";
import type { Journal } from "../journal/journal.js";
import type { Queries } from "../journal/queries.js";
import { isOffloaded } from "../journal/records.js";

// The journal's settings.
export const STORE = "store";
export const IN_FLEET = "in_fleet";
/** The node has taken a bucket over, and has yet to adopt all that is in it. */
export const RECOVERING = "recovering";

const OWN_OPERATIONS = ["offload", "move", "hand_over", "relinquish"];

export interface StoreOptions {
  /** s3://BUCKET/PREFIX */
  store?: string;
  /** The default is in the data directory, and a fleet then shares it through etcd. */
  storeKeyFile?: string;
  /** Takes the bucket from a fleet, or back from another node if this one has nothing left from before. */
  storeTakeover?: boolean;
  secretKeyFile?: string;
  offloadAfterMs?: number;
  backupEveryMs?: number;
  etcd?: string[];
  etcdCa?: string;
  etcdCert?: string;
  etcdKey?: string;
  /** HOST:PORT, on which the node listens for the others. */
  advertise?: string;
  /** How long etcd goes without word from this node before it counts as lost, in seconds. */
  lostAfter?: number;
}

export function checkStoreOptions(options: StoreOptions): void {
  const { store, etcd = [], advertise, etcdCa, etcdCert, etcdKey, lostAfter } = options;
  if (!store && options.storeTakeover) throw invalid("--store-takeover needs --store.");
  if (etcd.length === 0 && (etcdCa || etcdCert || etcdKey || lostAfter !== undefined))
    throw invalid("--etcd-ca, --etcd-cert, --etcd-key and --lost-after need --etcd.");
  if (lostAfter === 0) throw invalid("--lost-after needs a time, such as 10s or 1h.");
  if ((etcd.length > 0 || advertise) && !(store && etcd.length > 0 && advertise))
    throw invalid("A fleet takes --etcd, --store and --advertise together.");
  const address = advertise === undefined ? undefined : parseAddress(advertise);
  if (address && ("path" in address || !address.port || /^(0\.0\.0\.0|::)$/.test(address.host)))
    throw invalid(
      "--advertise takes the HOST:PORT at which the other nodes reach this one, such as 10.0.0.5:7071.",
    );
}

export function hasOffloaded(read: Queries): boolean {
  for (const record of read.scanInstances(EXISTING_STATES)) if (record.isOffloaded) return true;
  for (const manifest of read.scanManifests()) if (isOffloaded(manifest)) return true;
  return false;
}

/** Throws if the node has what only the bucket or the fleet that it is now started without can serve. */
export async function checkNothingIsMissed(
  journal: Journal,
  { store, etcd = [] }: StoreOptions,
): Promise<void> {
  const { read } = journal;
  const isBusy = () =>
    read.openOperations().some(({ operation }) => OWN_OPERATIONS.includes(operation.kind));
  if (read.setting(IN_FLEET) && etcd.length === 0) {
    if (isBusy() || EXISTING_STATES.some((state) => read.countInstances(state) > 0))
      throw invalid(
        `This node has instances of a fleet, which another node may have taken since. Give --etcd, or first run "barista drain --evacuate".`,
      );
    await journal.commit((tx) => tx.putSetting(IN_FLEET, ""));
  }
  const used = read.setting(STORE);
  if (used && !store && (isBusy() || hasOffloaded(read)))
    throw invalid(
      `Some of this node's instances, snapshots or templates are only in ${used}. Give --store ${used}.`,
    );
}
