import { create } from "@bufbuild/protobuf";
import { timestampFromMs, timestampMs } from "@bufbuild/protobuf/wkt";
import { isUp } from "../core/states.js";
import { Limit as GuestLimit } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import { LimitReportSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import type { InstanceRecord } from "../journal/records.js";
import type { Limit } from "../runtimes/limits.js";
import { explainLimit } from "../runtimes/limits.js";

/** A guest must not be able to keep the journal busy. */
const SHORTEST_GAP_MS = 1000;

const KILLS: Partial<Record<GuestLimit, Limit>> = {
  [GuestLimit.MEMORY]: "memory",
  [GuestLimit.PROCESSES]: "processes",
};

/** The limit for which a guest says that it has killed a process, if it names one that is known. */
export function limitOfKill(killedFor: GuestLimit): Limit | undefined {
  return KILLS[killedFor];
}

export function describeLimit({ instance }: InstanceRecord, limit: Limit): string {
  return `the instance ${explainLimit(limit, instance.resources)}`;
}

/** Makes this the instance's last limit. */
export async function noteLimit(journal: Journal, instanceId: string, limit: Limit, nowMs: number) {
  const record = journal.read.instance(instanceId);
  const detail = describeLimit(record, limit);
  const last = record.instance.lastLimit;
  if (last?.at && last.detail === detail && nowMs - timestampMs(last.at) < SHORTEST_GAP_MS) return;
  await journal.commit((tx) => {
    if (!isUp(tx.read.instance(instanceId).instance.state)) return;
    const report = create(LimitReportSchema, { detail, at: timestampFromMs(nowMs) });
    tx.edit(instanceId).instance.lastLimit = report;
  });
}
