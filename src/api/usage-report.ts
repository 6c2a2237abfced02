import { create } from "@bufbuild/protobuf";
import { timestampMs } from "@bufbuild/protobuf/wkt";
import { EXISTING_STATES } from "../core/states.js";
import {
  type GetUsageRequest,
  type UsageRow,
  UsageRowSchema,
} from "../gen/barista/node/v1alpha1/projects_pb.js";
import { dayOf } from "../instances/meter.js";
import { fullBytesOf } from "../journal/records.js";
import { hasLabels } from "./listings.js";
import { measure, type UsageNeeds } from "./usage.js";

/** What has been used, by project and by the value of one label. */
export async function usageReport(
  needs: UsageNeeds,
  { since, labelSelector, byLabel }: GetUsageRequest,
) {
  const { read } = needs.journal;
  const rows = new Map<string, UsageRow>();
  function rowFor(project: string, labels: Record<string, string>): UsageRow {
    // What the selector leaves out is added to a row that nobody sees.
    if (!hasLabels(labels, labelSelector)) return create(UsageRowSchema);
    const labelValue = Object.hasOwn(labels, byLabel) ? labels[byLabel] : "";
    const key = `${project} ${labelValue}`;
    const row = rows.get(key) ?? create(UsageRowSchema, { project, labelValue });
    rows.set(key, row);
    return row;
  }

  await needs.meter.store();
  for (const used of read.projects.consumption(since ? dayOf(timestampMs(since)) : 0)) {
    const row = rowFor(used.project, used.labels);
    row.cpuSeconds += used.cpuSeconds;
    row.memoryMibHours += used.memoryMibSeconds / 3600;
  }
  for (const { instanceId, usage } of await measure(
    needs,
    read.scanInstances(EXISTING_STATES),
    labelSelector,
  )) {
    const { project, spec } = read.instance(instanceId).instance;
    rowFor(project, spec.labels).diskBytes += usage?.disk?.allocatedBytes ?? 0n;
  }
  for (const manifest of read.scanManifests()) {
    const { project, spec } = manifest.instance;
    rowFor(project, spec.labels).snapshotBytes += fullBytesOf(manifest);
  }
  for (const { project, sizeBytes } of read.projects.imageClaims()) {
    rowFor(project, {}).imageBytes += BigInt(sizeBytes);
  }
  return { rows: [...rows].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, row]) => row) };
}
