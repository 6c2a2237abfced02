// The instance that a capsule stands for. Whoever made the capsule chose all of this, so it is checked like a request.
import { isIPv4 } from "node:net";
import { create } from "@bufbuild/protobuf";
import { timestampFromMs, timestampMs } from "@bufbuild/protobuf/wkt";
import { imageConfigOf, importedDigestOf } from "../../capsules/capsules.js";
import { damaged, incompatible } from "../../capsules/manifest.js";
import { BaristaError, forbidden } from "../../core/errors.js";
import { GUEST_PORT } from "../../core/guest-layout.js";
import { newId } from "../../core/ids.js";
import { madeImageRef } from "../../core/image-source.js";
import { required } from "../../core/required.js";
import { templateHash } from "../../core/snapshot-keys.js";
import type { Admission } from "../../engine/verb.js";
import { InstanceRecordSchema } from "../../gen/barista/journal/v1/journal_pb.js";
import {
  CreateInstanceRequestSchema,
  ErrorReason,
  type ImportCapsuleRequest,
  InstancePolicySchema,
  type InstanceSpec,
  PortAccess,
  type PublishedPort,
  SnapshotKind,
  SnapshotSchema,
  TemplateRefSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../../journal/queries.js";
import {
  asInstanceRecord,
  bootResourcesOf,
  type CapsuleRecord,
  type InstanceRecord,
  imageDigestOf,
  type Manifest,
  manifestOf,
} from "../../journal/records.js";
import { checkHostFolders } from "../../projects/privileges.js";
import type { Runtime } from "../../runtimes/runtime.js";
import type { Host } from "../host.js";
import { checkedMounts } from "./mounts.js";
import { checkedNetwork } from "./network.js";
import { checkPolicy } from "./policy.js";
import { checkProcessor } from "./restorable.js";
import { checkHookTimeout, checkSpec, chooseRuntime, resolveResources } from "./spec-checks.js";

export const keepsMemory = ({ content }: CapsuleRecord) =>
  content.source.snapshot.kind === SnapshotKind.MEMORY_AND_DISK;

export function requireCapsule(read: Queries, capsuleId: string): CapsuleRecord {
  const record = read.projects.findCapsule(capsuleId.trim().toLowerCase());
  if (record) return record;
  const message = `There is no capsule "${capsuleId.slice(0, 100)}". "barista capsule ls" lists them.`;
  throw new BaristaError(ErrorReason.CAPSULE_NOT_FOUND, message);
}

/** Gives the record, and what it has closed for want of trust. */
export function importedRecord(
  { tx, draft: { caller } }: Admission,
  capsule: CapsuleRecord,
  { name, trust }: ImportCapsuleRequest,
  { host, runtimes }: { host: Host; runtimes: Runtime[] },
): { record: InstanceRecord; closed: string[] } {
  const { instance, bootstrap, snapshot, guestAddress, requiresHardwareIsolation } =
    capsule.content.source;
  const { project } = tx.read;
  if (trust && caller && !caller.isAdmin)
    throw forbidden("Only the node's administrator may vouch for a capsule. Leave out --trust.");
  imageConfigOf(capsule);
  if (guestAddress && !isIPv4(guestAddress)) throw damaged("its guest has no valid address");

  // The node may still have files of the earlier id, even if its journal does not know them.
  const instanceId = newId();
  const given = instance.spec.network && checkedNetwork(instance.spec.network);
  const { ports = [] } = instance.policy ?? {};
  const isPublic = ({ access }: PublishedPort) => access === PortAccess.PUBLIC;
  const open = [
    ...(given?.allowHostPorts ?? []).map((port) => `the host's port ${port}`),
    ...(given?.allowNets ?? []),
    ...ports.filter(isPublic).map(({ port }) => `its public port ${port || "*"}`),
  ];
  const closed = trust ? [] : open;
  const spec: InstanceSpec = {
    ...instance.spec,
    instanceId,
    runtime: instance.runtime,
    template: create(TemplateRefSchema, {
      oci: madeImageRef("imported", importedDigestOf(capsule)),
    }),
    network: given && (trust ? given : { ...given, allowHostPorts: [], allowNets: [] }),
    // The memory knows its mounts by their order.
    mounts: instance.spec.mounts.reduce<InstanceSpec["mounts"]>(
      (earlier, mount) => checkedMounts(tx.read, [mount], earlier, capsule.content.volumes),
      [],
    ),
  };
  checkSpec(spec);
  for (const hook of [bootstrap?.preSnapshot, bootstrap?.postRestore])
    checkHookTimeout(hook?.timeoutMs ?? 0);
  const mounted = spec.mounts.map(({ source }) => source.value);
  const [booted, { memMib, diskMib }] = [
    bootResourcesOf(capsule.content.source),
    instance.resources,
  ];
  if (
    booted.memMib > memMib ||
    !memMib ||
    !diskMib ||
    capsule.content.volumes.some(({ name }) => !mounted.includes(name))
  )
    throw damaged("its sizes or its volumes do not fit its instance");
  const folder = spec.mounts.find(({ source }) => source.case === "hostPath")?.source.value;
  if (folder !== undefined && !trust)
    throw incompatible(
      `The capsule mounts the host's folder ${JSON.stringify(folder)}. An administrator can allow that with --trust.`,
    );
  if (caller) checkHostFolders(caller, spec.mounts);

  const runtime = chooseRuntime(
    create(CreateInstanceRequestSchema, {
      spec,
      requireHardwareIsolation: requiresHardwareIsolation,
    }),
    runtimes,
  );
  if (!runtime.capabilities.capsuleImport)
    throw incompatible(`The ${runtime.name} runtime takes no capsules.`);
  if (keepsMemory(capsule)) checkMemoryFits(capsule.content.source, runtime, host, trust);

  const policy = { ...create(InstancePolicySchema, instance.policy) };
  if (!trust)
    policy.ports = ports.map((it) =>
      isPublic(it) ? { ...it, access: PortAccess.UNSPECIFIED } : it,
    );
  const hasLapsed = policy.deadline && timestampMs(policy.deadline) <= tx.nowMs;
  const { token } = required(bootstrap, "a capsule's bootstrap");
  if (!/^[\w-]{16,256}$/.test(token)) throw damaged("its guest has no valid token");
  const record = create(InstanceRecordSchema, {
    instance: {
      ...{ spec, project, runtime: runtime.name, createdAt: timestampFromMs(tx.nowMs) },
      policy: checkPolicy(
        tx,
        { instanceId, project },
        { ...policy, name: name || policy.name, deadline: hasLapsed ? undefined : policy.deadline },
      ),
      resources: resolveResources(instance.resources, host),
      bootResources:
        keepsMemory(capsule) && instance.bootResources
          ? resolveResources(instance.bootResources, host)
          : undefined,
      lineage: {
        lineageId: capsule.capsule.manifest.lineageId,
        parentInstanceId: instance.spec.instanceId.slice(0, 26),
        sourceCapsuleId: capsule.capsule.capsuleId,
      },
    },
    bootstrap: { ...required(bootstrap, "a capsule's bootstrap"), port: GUEST_PORT },
    bundleRef: keepsMemory(capsule) ? snapshot.runtimeBundleRef : "",
    // So its first resume tells it its name, and this node's authority.
    inheritedToken: keepsMemory(capsule) ? token : "",
    ...{ guestAddress, requiresHardwareIsolation, creator: caller },
  });
  return { record: asInstanceRecord(record), closed };
}

function checkMemoryFits(source: Manifest, runtime: Runtime, host: Host, trust: boolean): void {
  try {
    checkProcessor(host, source);
  } catch (error) {
    throw incompatible(
      `${BaristaError.from(error).message} Import it on a host like its own, or export the instance once it is stopped.`,
    );
  }
  if (trust || runtime.snapshots?.hasBundle(source.snapshot.runtimeBundleRef)) return;
  throw incompatible(
    "The capsule's memory needs other versions of Barista's programs than this node has. The capsule has them, and the host would run them as root. If you know where it comes from, import it as an administrator with --trust.",
  );
}

/** The manifest of the memory, for the instance as it is here. */
export function importedManifest(
  record: InstanceRecord,
  { content: { source } }: CapsuleRecord,
  host: Host,
): Manifest {
  const { cpuClass, kind, createdAt, runtimeBundleRef: bundleRef, tier } = source.snapshot;
  const hash = templateHash({
    imageDigest: imageDigestOf(record),
    resources: bootResourcesOf(record),
    bundleRef,
    arch: host.arch,
  });
  const snapshot = create(SnapshotSchema, {
    cpuClass,
    kind,
    createdAt,
    runtimeBundleRef: bundleRef,
    tier,
    templateHash: hash,
  });
  return manifestOf(record, snapshot, source.cpuFeatures);
}
