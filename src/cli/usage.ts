// What `stats` and `df` print, for people and as JSON.
import {
  type DiskUsage,
  InstanceState,
  InstanceStateSchema,
  type InstanceStats,
  type Size,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { enumName } from "./json.js";
import { sizeText, table } from "./text.js";

const PARTS = ["disks", "snapshots", "pages", "images", "logs", "bundles", "journal"] as const;

export function statsTable(all: InstanceStats[]): string {
  const rows = all.map(({ instanceId, name, state, usage }) => [
    instanceId,
    name || "-",
    InstanceState[state],
    sizeText(usage?.memoryBytes),
    `${(usage?.cpuSeconds ?? 0).toFixed(1)} s`,
    ...sizeCells(usage?.disk),
  ]);
  return table([["ID", "NAME", "STATE", "MEMORY", "CPU", "DISK", "APPARENT"], ...rows]);
}

export function statsJson({ instanceId, name, state, usage }: InstanceStats) {
  return {
    instance_id: instanceId,
    name,
    state: enumName(InstanceStateSchema, state),
    memory_bytes: Number(usage?.memoryBytes ?? 0),
    cpu_seconds: usage?.cpuSeconds ?? 0,
    disk: sizeJson(usage?.disk),
  };
}

export function diskUsageText(usage: DiskUsage): string {
  return table([
    ["KIND", "ALLOCATED", "APPARENT"],
    ...PARTS.map((part) => [part, ...sizeCells(usage[part])]),
    ["reserved", sizeText(usage.reservedBytes)],
    ["free", sizeText(usage.freeBytes)],
  ]);
}

export function diskUsageJson(usage: DiskUsage) {
  return {
    ...Object.fromEntries(PARTS.map((part) => [part, sizeJson(usage[part])])),
    reserved_bytes: Number(usage.reservedBytes),
    free_bytes: Number(usage.freeBytes),
  };
}

function sizeCells(size: Size | undefined): string[] {
  return [sizeText(size?.allocatedBytes), sizeText(size?.apparentBytes)];
}

function sizeJson(size: Size | undefined) {
  return {
    allocated_bytes: Number(size?.allocatedBytes ?? 0),
    apparent_bytes: Number(size?.apparentBytes ?? 0),
  };
}
