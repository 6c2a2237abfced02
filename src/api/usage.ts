import { create } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { ALL_STATES } from "../core/states.js";
import {
  DiskUsageSchema,
  type GetStatsRequest,
  InstanceState,
  type Size,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { sizeOf } from "../host/space.js";
import type { Services } from "../instances/services.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { hasLabels } from "./listings.js";

const EXISTING = ALL_STATES.filter((state) => state !== InstanceState.DESTROYED);
const AT_ONCE = 8;

export async function stats(services: Services, { instanceId, labelSelector }: GetStatsRequest) {
  const { read } = services.journal;
  const records = instanceId ? [read.instance(instanceId)] : read.instances(EXISTING);
  const chosen = records.filter((record) => hasLabels(record, labelSelector));
  return { instances: await measure(services, chosen) };
}

/** `file` gives the path of a name in the data directory. */
export async function diskUsage(services: Services, file: (name: string) => string) {
  const { journal, snapshots, images, capacity } = services;
  const instances = await measure(services, journal.read.instances(EXISTING));
  const imageBytes = BigInt((await images.list()).reduce((sum, it) => sum + it.sizeBytes, 0));
  const total = (field: keyof Omit<Size, `$${string}`>) =>
    instances.reduce((sum, { usage }) => sum + (usage?.disk?.[field] ?? 0n), 0n);
  const { reservedBytes, freeBytes } = capacity.reserve.space();
  return create(DiskUsageSchema, {
    disks: { allocatedBytes: total("allocatedBytes"), apparentBytes: total("apparentBytes") },
    snapshots: await snapshots.size(),
    pages: await services.compactor.size(),
    images: { allocatedBytes: imageBytes, apparentBytes: imageBytes },
    logs: await services.logs.size(),
    bundles: await sizeOf(file("bundles")),
    journal: await sizeOf(file("journal.db"), file("journal.db-wal")),
    reservedBytes: BigInt(reservedBytes),
    freeBytes: BigInt(freeBytes),
  });
}

/** An instance whose substrate cannot be asked has no usage, and does not hide the others'. */
function measure({ sandboxes }: Services, records: InstanceRecord[]) {
  const usageOf = async (record: InstanceRecord) => sandboxes.runtimeOf(record).usage(idOf(record));
  const inTurn = pLimit(AT_ONCE);
  return Promise.all(
    records.map(async (record) => ({
      instanceId: idOf(record),
      name: record.instance.policy?.name,
      state: record.instance.state,
      usage: await inTurn(usageOf, record).catch(() => undefined),
    })),
  );
}
