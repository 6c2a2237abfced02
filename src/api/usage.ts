import { create } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { EXISTING_STATES } from "../core/states.js";
import { sharedLayers } from "../disks/shared-layers.js";
import {
  DiskUsageSchema,
  type GetStatsRequest,
  type Size,
  type Usage,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { sizeOf, sizeOfUnseen } from "../host/space.js";
import type { ImageStore } from "../images/image-store.js";
import type { Capacity } from "../instances/admission/capacity.js";
import type { Meter } from "../instances/meter.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Journal } from "../journal/journal.js";
import { fullBytesOf, type InstanceRecord, idOf } from "../journal/records.js";
import type { LogStore } from "../logs/log-store.js";
import type { Compactor } from "../snapshots/compactor.js";
import { hasLabels } from "./listings.js";

const AT_ONCE = 8;

export interface UsageNeeds {
  journal: Journal;
  sandboxes: Sandboxes;
  capacity: Capacity;
  meter: Meter;
  images: Pick<ImageStore, "list">;
  compactor: Pick<Compactor, "size">;
  logs: Pick<LogStore, "size">;
  /** The path of a file in the data directory. */
  file(name: string): string;
}

export async function stats(needs: UsageNeeds, { instanceId, labelSelector }: GetStatsRequest) {
  const { read } = needs.journal;
  const records = instanceId ? [read.instance(instanceId)] : read.scanInstances(EXISTING_STATES);
  return { instances: await measure(needs, records, labelSelector) };
}

export async function diskUsage(needs: UsageNeeds) {
  const { journal, images, capacity, file } = needs;
  const instances = await measure(needs, journal.read.scanInstances(EXISTING_STATES));
  const imageBytes = BigInt((await images.list()).reduce((sum, it) => sum + it.sizeBytes, 0));
  const total = (field: keyof Omit<Size, `$${string}`>) =>
    instances.reduce((sum, { usage }) => sum + (usage?.disk?.[field] ?? 0n), 0n);
  const { reservedBytes, freeBytes } = capacity.reserve.space();
  // A layer counts once, and among the disks if an instance has it.
  const { inodes, repeatedBytes } = await sharedLayers(file("instances"));
  const diskBytes = total("allocatedBytes") - repeatedBytes;
  return create(DiskUsageSchema, {
    // Forks that are made between the two measurements are only in the second.
    disks: {
      allocatedBytes: diskBytes > 0n ? diskBytes : 0n,
      apparentBytes: total("apparentBytes"),
    },
    snapshots: await sizeOfUnseen(inodes, file("snapshots")),
    volumes: await sizeOfUnseen(inodes, file("volumes")),
    capsules: await sizeOf(file("capsules")),
    pages: await needs.compactor.size(),
    images: { allocatedBytes: imageBytes, apparentBytes: imageBytes },
    logs: await needs.logs.size(),
    bundles: await sizeOf(file("bundles")),
    journal: await sizeOf(file("journal.db"), file("journal.db-wal")),
    reservedBytes: BigInt(reservedBytes),
    freeBytes: BigInt(freeBytes),
  });
}

/** An instance whose substrate cannot be asked has no usage, and does not hide the others'. */
export function measure(needs: UsageNeeds, records: Iterable<InstanceRecord>, labels = {}) {
  const inTurn = pLimit(AT_ONCE);
  const measuring = [];
  for (const record of records) {
    if (!hasLabels(record.instance.spec.labels, labels)) continue;
    const { state, runtime, policy } = record.instance;
    const row = { instanceId: idOf(record), name: policy?.name, state };
    const usage = inTurn(usageOf, needs, runtime, row.instanceId).catch(() => undefined);
    measuring.push(usage.then((usage) => ({ ...row, usage })));
  }
  return Promise.all(measuring);
}

async function usageOf(
  { journal, sandboxes, meter }: UsageNeeds,
  runtimeName: string,
  instanceId: string,
): Promise<Usage> {
  const runtime = sandboxes.runtimeNamed(runtimeName);
  const now = await runtime.usage(instanceId);
  const cpuSeconds = (await meter.cpuSecondsOf(runtime, instanceId)) ?? now.cpuSeconds;
  const snapshotBytes = journal.read
    .snapshots(instanceId)
    .reduce((sum, it) => sum + fullBytesOf(it), 0n);
  return { ...now, cpuSeconds, snapshotBytes };
}
