import { create } from "@bufbuild/protobuf";
import { timestampFromMs, timestampMs } from "@bufbuild/protobuf/wkt";
import { BaristaError, invalid } from "../core/errors.js";
import { ErrorReason, type Lease, LeaseSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { editLive } from "./admission/policy.js";
import type { Services } from "./services.js";

const MAX_SECONDS = 86_400;
/** Clients and the workload are counted apart, so that a guest cannot crowd clients out. */
const MAX_LEASES = 64;
const NAME = /^[\w.:-]{1,128}$/;
const WORKLOAD = "workload";

const endOf = ({ expiresAt }: Lease) => (expiresAt ? timestampMs(expiresAt) : 0);
const isWorkloads = (name: string) => name.startsWith(WORKLOAD);

/** A name that cannot be a client's by accident, so that the workload ends only its own leases. */
export const workloadLease = (name: string) => (name ? `${WORKLOAD}:${name}` : WORKLOAD);

export function liveLeases({ instance }: InstanceRecord, nowMs: number): Lease[] {
  return instance.leases.filter((lease) => endOf(lease) > nowMs);
}

/** When the last lease ends, or 0. */
export function leasedUntilMs({ instance }: InstanceRecord): number {
  return Math.max(0, ...instance.leases.map(endOf));
}

/** Takes, renews or ends a lease. It is in the journal, so a restart of the node does not end it. */
export function setLease(services: Services, idOrName: string, name: string, seconds: number) {
  if (!NAME.test(name)) {
    throw invalid("A lease's name has up to 128 letters, digits and any of _ . : and -.");
  }
  if (seconds > MAX_SECONDS) {
    throw invalid(`A lease lasts at most ${MAX_SECONDS} s. Renew it to keep it for longer.`);
  }
  return services.journal.commit((tx) => {
    const record = editLive(tx, idOrName, "keep awake");
    const leases = liveLeases(record, tx.nowMs).filter((lease) => lease.name !== name);
    if (seconds > 0) {
      if (leases.filter((it) => isWorkloads(it.name) === isWorkloads(name)).length >= MAX_LEASES) {
        const message = `The instance has ${MAX_LEASES} leases. End one, or renew one by its name.`;
        throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
      }
      const expiresAt = timestampFromMs(tx.nowMs + seconds * 1000);
      leases.push(create(LeaseSchema, { name, expiresAt }));
    }
    record.instance.leases = leases;
    services.activity.restartTtl(idOf(record));
    return record;
  });
}
