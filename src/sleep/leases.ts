import { create } from "@bufbuild/protobuf";
import { timestampFromMs, timestampMs } from "@bufbuild/protobuf/wkt";
import { BaristaError, invalid } from "../core/errors.js";
import type { Lease } from "../gen/barista/node/v1alpha1/node_pb.js";
import { ErrorReason, LeaseSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord } from "../journal/records.js";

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

/** The instance's leases once one is taken, renewed or, with 0 seconds, ended. */
export function withLease(
  record: InstanceRecord,
  name: string,
  seconds: number,
  nowMs: number,
): Lease[] {
  if (!NAME.test(name)) {
    throw invalid("A lease's name has up to 128 letters, digits and any of _ . : and -.");
  }
  if (seconds > MAX_SECONDS) {
    throw invalid(`A lease lasts at most ${MAX_SECONDS} s. Renew it to keep it for longer.`);
  }
  const others = liveLeases(record, nowMs).filter((lease) => lease.name !== name);
  if (seconds === 0) return others;
  if (others.filter((it) => isWorkloads(it.name) === isWorkloads(name)).length >= MAX_LEASES) {
    const message = `The instance has ${MAX_LEASES} leases. End one, or renew one by its name.`;
    throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
  }
  return [
    ...others,
    create(LeaseSchema, { name, expiresAt: timestampFromMs(nowMs + seconds * 1000) }),
  ];
}
