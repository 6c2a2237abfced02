// What the verbs print for people.

import { type Timestamp, timestampDate } from "@bufbuild/protobuf/wkt";
import { printable } from "../core/printable.js";
import { DEFAULT_PROJECT } from "../core/projects.js";
import { commandText, durationText, imageText, sizeText, stopReasonText } from "../core/texts.js";
import type { NetworkPolicy } from "../gen/barista/node/v1alpha1/network_pb.js";
import type {
  DiskUsage,
  InstanceStats,
  Size,
  Template,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  type Event,
  EventType,
  ForkMode,
  type Instance,
  InstanceState,
  type Lineage,
  type NodeInfo,
  type Operation,
  OperationState,
  PortAccess,
  type PublishedPort,
  type Resources,
  RuntimeCapabilitiesSchema,
  type Snapshot,
  SnapshotKind,
  SnapshotOrigin,
  SnapshotTier,
  SubstrateHealth,
  TtlAction,
  WakeKind,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { jsonOf, workloadOf } from "./json.js";

const DISK_PARTS = [
  "disks",
  "volumes",
  "capsules",
  "snapshots",
  "pages",
  "images",
  "logs",
  "bundles",
  "journal",
] as const;

export function instanceTable(instances: Instance[]): string {
  const rows = instances.map((instance) => [
    instance.spec?.instanceId ?? "",
    instance.policy?.name || "-",
    instance.held ? "HELD" : InstanceState[instance.state],
    instance.ready ? "yes" : "no",
    instance.runtime,
    imageText(instance),
    portsText(instance.policy?.ports),
  ]);
  return tableWithProjects(
    ["ID", "NAME", "STATE", "READY", "RUNTIME", "IMAGE", "PORTS"],
    rows,
    instances,
  );
}

export function instanceText(instance: Instance): string {
  const { spec, policy, lastLimit } = instance;
  const action = (chosen?: TtlAction) => TtlAction[chosen || TtlAction.PAUSE];
  const { command, user, workdir } = workloadOf(instance);
  const labels = Object.entries(spec?.labels ?? {}).map((pair) => pair.join("="));
  return fields([
    ["id", spec?.instanceId],
    ["name", instance.policy?.name],
    ["project", instance.project === DEFAULT_PROJECT ? "" : instance.project],
    ["state", InstanceState[instance.state]],
    ["held", instance.held ? 'until "barista recover", since it may still run on a lost node' : ""],
    ["node", instance.nodeId],
    ["in the bucket", backupText(instance)],
    ["upload failed", instance.backup?.failure],
    ["in standby", instance.standbyUntil && `until ${timeText(instance.standbyUntil)}`],
    ["ready", instance.ready ? "yes" : "no"],
    ["stopped", stopReasonText(instance.stopReason)],
    ["last limit", lastLimit && `at ${timeText(lastLimit.at)}, ${lastLimit.detail}`],
    ["failure", instance.failure?.message],
    ["failed in", instance.failedOpId && `operation ${instance.failedOpId}`],
    ["image", imageText(instance)],
    ["digest", spec?.template?.oci?.digest],
    ["command", commandText(command)],
    ["user", user],
    ["workdir", workdir],
    ["runtime", instance.runtime],
    ["resources", resourcesText(instance.resources)],
    ["booted with", instance.bootResources && resourcesText(instance.bootResources)],
    ...(spec?.mounts ?? []).map(
      ({ source, path, readOnly }): Field => [
        "mount",
        `${source.value}:${path}${readOnly ? ":ro" : ""}`,
      ],
    ),
    ["network", networkText(spec?.network)],
    ["egress", spec?.egress?.mediated ? "mediated" : ""],
    ["secrets", secretsText(spec?.network)],
    ...(spec?.network?.headers ?? []).map(
      ({ domain, name, value }): Field => ["sets header", `${domain}=${name}: ${value}`],
    ),
    ["address", instance.network?.address],
    ["ports", portsText(policy?.ports)],
    ["forked from", lineageText(instance.lineage)],
    ["labels", labels.join(", ")],
    [
      "ttl",
      policy?.ttlSeconds ? `${action(policy.ttlAction)} after ${policy.ttlSeconds} s idle` : "",
    ],
    ["ttl ends", timeText(instance.ttlDeadline)],
    [
      "deadline",
      policy?.deadline && `${action(policy.deadlineAction)} at ${timeText(policy.deadline)}`,
    ],
    ["when idle", spec?.idleAction === undefined ? "" : action(spec.idleAction)],
    ["standby", policy?.standbySeconds ? `${policy.standbySeconds} s after a pause` : ""],
    ["wakes on use", policy?.wakeOnUse ? "yes" : ""],
    ["wakes at", timeText(instance.wakeAt)],
    ...instance.leases.map(
      ({ name, expiresAt }): Field => ["kept awake", `by ${name} until ${timeText(expiresAt)}`],
    ),
    ["snapshot", instance.latestSnapshotId],
    ["created", timeText(instance.createdAt)],
  ]);
}

export function snapshotTable(snapshots: Snapshot[]): string {
  const rows = snapshots.map((snapshot) => [
    snapshot.snapshotId,
    snapshot.name || "-",
    snapshot.instanceId,
    SnapshotKind[snapshot.kind],
    SnapshotOrigin[snapshot.origin],
    snapshot.tier === SnapshotTier.OBJECT_STORE
      ? "offloaded"
      : snapshot.compacted
        ? "compacted"
        : sizeText(snapshot.sizeBytes),
    timeText(snapshot.createdAt) ?? "",
  ]);
  return table([["ID", "NAME", "INSTANCE", "KIND", "ORIGIN", "SIZE", "CREATED"], ...rows]);
}

export function templateTable(templates: Template[]): string {
  const rows = templates.map(({ name, snapshot, runtime, image, createdAt }) => [
    name,
    SnapshotKind[snapshot?.kind ?? SnapshotKind.UNSPECIFIED],
    runtime,
    image?.image ?? "",
    timeText(createdAt) ?? "",
  ]);
  return tableWithProjects(["NAME", "KIND", "RUNTIME", "IMAGE", "CREATED"], rows, templates);
}

export function operationText(operation: Operation): string {
  const steps = operation.steps.map(({ name, done, durationMs }): Field => {
    const pending = name === operation.currentStep ? "begun" : "not begun";
    return [`  ${name}`, done ? durationText(durationMs) : pending];
  });
  return fields([
    ["id", operation.opId],
    ["kind", operation.kind],
    ["instance", operation.instanceId],
    ["requested by", operation.requestedBy],
    ["digest", operation.image?.digest],
    ["snapshot", operation.snapshotId],
    ["frozen for", operation.frozenMs ? durationText(operation.frozenMs) : ""],
    ["fork mode", operation.actualForkMode ? ForkMode[operation.actualForkMode] : ""],
    ["wake kind", operation.wakeKind ? WakeKind[operation.wakeKind] : ""],
    ["state", OperationState[operation.state]],
    ["error", operation.error?.message],
    ["degraded", operation.degraded],
    ["created", timeText(operation.createdAt)],
    ["steps", String(steps.length)],
    ...steps,
  ]);
}

export function eventText(event: Event): string {
  const { cursor, at, instanceId, type, state, message, stopReason } = event;
  const what = [state ? InstanceState[state] : "", message, stopReasonText(stopReason)];
  const words = [String(cursor), timeText(at), instanceId || "-", EventType[type], ...what];
  return printable(words.filter(Boolean).join(" ")).replaceAll("\n", " ");
}

export function nodeText(node: NodeInfo): string {
  const runtimes = node.runtimes.flatMap((runtime): Field[] => {
    const capabilities = Object.entries(jsonOf(RuntimeCapabilitiesSchema, runtime.capabilities));
    const health = [SubstrateHealth[runtime.health], runtime.healthDetail];
    return [
      ["runtime", runtime.name],
      ["  version", runtime.version],
      ["  health", health.filter(Boolean).join(": ")],
      ["  can do", capabilities.flatMap(([name, has]) => (has ? name : [])).join(", ")],
    ];
  });
  return fields([
    ["id", node.nodeId],
    ["version", node.agentVersion],
    ["arch", node.arch],
    ["cpu class", node.cpuClass],
    ["bucket", node.fleet?.bucket],
    ["advertises", node.fleet?.advertise],
    ["total", resourcesText(node.totalResources)],
    ["allocatable", resourcesText(node.allocatableResources)],
    ...runtimes,
  ]);
}

export function statsTable(all: InstanceStats[]): string {
  const rows = all.map(({ instanceId, name, state, usage }) => [
    instanceId,
    name || "-",
    InstanceState[state],
    sizeText(usage?.memoryBytes),
    `${(usage?.cpuSeconds ?? 0).toFixed(1)} s`,
    ...sizeCells(usage?.disk),
    sizeText(usage?.snapshotBytes),
  ]);
  return table([
    ["ID", "NAME", "STATE", "MEMORY", "CPU", "DISK", "APPARENT", "SNAPSHOTS"],
    ...rows,
  ]);
}

export function diskUsageText(usage: DiskUsage): string {
  return table([
    ["KIND", "ALLOCATED", "APPARENT"],
    ...DISK_PARTS.map((part) => [part, ...sizeCells(usage[part])]),
    ["reserved", sizeText(usage.reservedBytes)],
    ["free", sizeText(usage.freeBytes)],
  ]);
}

type Field = [label: string, value: string | undefined];

/** Labels and values in two columns. A field without a value is left out. */
function fields(all: Field[]): string {
  return table(all.flatMap(([label, value]) => (value ? [[label, value]] : [])));
}

export function table(rows: string[][]): string {
  const widths: number[] = [];
  for (const row of rows) {
    for (const [at, cell] of row.entries()) widths[at] = Math.max(widths[at] ?? 0, cell.length);
  }
  const pad = (cell: string, at: number) => cell.padEnd(widths[at] ?? 0);
  return printable(rows.map((row) => row.map(pad).join("  ").trimEnd()).join("\n"));
}

/** A node that has only the default project is spared the column. */
export function tableWithProjects(
  head: string[],
  rows: string[][],
  owned: { project: string }[],
): string {
  if (owned.every(({ project }) => !project || project === DEFAULT_PROJECT))
    return table([head, ...rows]);
  return table([
    ["PROJECT", ...head],
    ...rows.map((row, at) => [owned[at]?.project ?? "", ...row]),
  ]);
}

function sizeCells(size: Size | undefined): string[] {
  return [sizeText(size?.allocatedBytes), sizeText(size?.apparentBytes)];
}

function backupText({ backup, spec }: Instance): string | undefined {
  if (!backup) return undefined;
  if (!backup.takenAt) return "nothing yet";
  const folders = spec?.mounts.some(({ source }) => source.case === "hostPath")
    ? ", but for its host folders"
    : "";
  const where = backup.isOffloaded ? ", and it has left the node's disk" : "";
  return (
    (backup.isCurrent ? "all of it" : `as it was at ${timeText(backup.takenAt)}`) + folders + where
  );
}

function networkText(network: NetworkPolicy | undefined): string {
  const {
    none,
    allowHostPorts = [],
    allowNets = [],
    allowDomains = [],
    denyDomains = [],
    denyNets = [],
  } = network ?? {};
  const allowed = [
    ...allowDomains,
    ...allowHostPorts.map((port) => `host port ${port}`),
    ...allowNets,
  ];
  const listed = (verb: string, rules: string[]) =>
    rules.length > 0 ? `, ${verb} ${rules.join(", ")}` : "";
  const mode = none || allowDomains.length > 0 ? "none" : "default";
  return mode + listed("allowing", allowed) + listed("denying", [...denyDomains, ...denyNets]);
}

function secretsText(network: NetworkPolicy | undefined): string {
  const uses = Object.entries(network?.secrets ?? {});
  return uses
    .map(([variable, name]) => (variable === name ? name : `${variable}=${name}`))
    .join(", ");
}

function portsText(ports: PublishedPort[] = []): string {
  const texts = ports.map(({ port, access, neverWakes }) => {
    const notes = [access && PortAccess[access]?.toLowerCase(), neverWakes && "never wakes"];
    const note = notes.filter(Boolean).join(", ");
    return `${port || "all"}${note && ` (${note})`}`;
  });
  return texts.join(", ");
}

function lineageText(lineage: Lineage | undefined): string | undefined {
  const snapshot = lineage?.sourceSnapshotId && `, snapshot ${lineage.sourceSnapshotId}`;
  return lineage?.parentInstanceId && `${lineage.parentInstanceId}${snapshot}`;
}

function resourcesText(resources: Resources | undefined): string | undefined {
  if (!resources) return undefined;
  const { vcpu, memMib, diskMib } = resources;
  return `${vcpu} vCPU, ${memMib} MiB of memory, ${diskMib} MiB of disk`;
}

export function timeText(time: Timestamp | undefined): string | undefined {
  return time && timestampDate(time).toISOString();
}
