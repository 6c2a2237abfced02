import { BaristaError } from "../../core/errors.js";
import { templateHash } from "../../core/snapshot-keys.js";
import { ErrorReason, SnapshotKind } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord, Manifest } from "../../journal/records.js";
import { bootResourcesOf, imageDigestOf, isOffloaded } from "../../journal/records.js";
import type { Runtime } from "../../runtimes/runtime.js";
import type { Host } from "../host.js";

/** Throws unless the snapshot has memory, and its keys fit this host and this instance. */
export function checkRestorable(
  host: Host,
  runtime: Runtime,
  record: Pick<InstanceRecord, "instance">,
  manifest: Manifest | undefined,
): void {
  if (manifest?.snapshot.kind !== SnapshotKind.MEMORY_AND_DISK) {
    const message = manifest ? "Only the disk was kept." : "The paused memory was deleted.";
    throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
  }
  const { runtimeBundleRef: bundleRef } = manifest.snapshot;
  checkProcessor(host, manifest);
  // The bundle comes from the bucket together with the memory.
  if (!isOffloaded(manifest) && !runtime.snapshots?.hasBundle(bundleRef)) {
    const message = `The memory belongs to the bundle ${bundleRef}, which this node does not have.`;
    throw new BaristaError(ErrorReason.BUNDLE_MISMATCH, message);
  }
  const hash = templateHash({
    imageDigest: imageDigestOf(record),
    resources: bootResourcesOf(manifest),
    bundleRef,
    arch: host.arch,
  });
  if (manifest.snapshot.templateHash !== hash) {
    const message = "The memory was saved with another image, architecture or size of instance.";
    throw new BaristaError(ErrorReason.BUNDLE_MISMATCH, message);
  }
}

export function checkProcessor(
  host: Host,
  { snapshot: { cpuClass }, cpuFeatures }: Manifest,
): void {
  if (cpuClass === host.cpuClass) return;
  const here = host.cpuFeatures.split(" ");
  const missing = cpuFeatures.split(" ").filter((it) => it && !here.includes(it));
  const lacks = missing.length > 0 ? `, which lacks ${missing.join(", ")}` : "";
  const message = `The memory was saved on a processor of class ${cpuClass}, and this one is ${host.cpuClass}${lacks}.`;
  throw new BaristaError(ErrorReason.CPU_CLASS_MISMATCH, message);
}

/** For a request that requires memory. */
export function requireRestorable(...args: Parameters<typeof checkRestorable>): void {
  try {
    checkRestorable(...args);
  } catch (error) {
    throw memoryRefused(BaristaError.from(error));
  }
}

export function memoryRefused({ reason, message }: BaristaError): BaristaError {
  const advice = "Without requiring memory, the workload boots afresh on the same disk.";
  return new BaristaError(reason, `${message} ${advice}`);
}
