import { create, toBinary } from "@bufbuild/protobuf";
import { BaristaError, invalid } from "../../core/errors.js";
import { isUlid } from "../../core/ids.js";
import { isDigest } from "../../core/image-source.js";
import { templateHash } from "../../core/snapshot-keys.js";
import {
  type CreateInstanceRequest,
  EgressMode,
  ErrorReason,
  type InstanceSpec,
  InstanceSpecSchema,
  type Resources,
  ResourcesSchema,
  TtlAction,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../../journal/queries.js";
import { mediationOf, networkOf } from "../../network/policy.js";
import type { Runtime } from "../../runtimes/runtime.js";
import type { Host } from "../host.js";

export const DEFAULT_RESOURCES = { vcpu: 2, memMib: 1024, diskMib: 10_240n };
const MIN_MIB = 16n;
const MAX_MIB = 4n << 20n;
const MAX_LABELS = 256;
const MAX_LABEL_LENGTH = 4096;
/** In a fleet it is a part of one entry in etcd, which takes 1.5 MiB. */
const MAX_SPEC_KIB = 1280;
const MAX_HOOK_TIMEOUT_MS = 3_600_000;

/** Refuses a spec that no node could serve. */
export function checkSpec(spec: InstanceSpec): void {
  if (!isUlid(spec.instanceId)) {
    throw invalid(`The instance id "${spec.instanceId}" is not a ULID of 26 letters and digits.`);
  }
  const digest = spec.template?.oci?.digest ?? "";
  if (!isDigest(digest)) {
    throw invalid(
      `template.oci.digest is "${digest}", and must be "sha256:" and 64 hex digits. "barista pull IMAGE" prints it.`,
    );
  }
  const { process, hooks, labels, egress } = spec;
  checkCommand(process?.env ?? {}, process?.workdir ?? "", [
    process?.startCmd,
    process?.args,
    process?.readyCmd,
    hooks?.preSnapshotCmd,
    hooks?.postRestoreCmd,
  ]);
  checkHookTimeout(Math.max(hooks?.preSnapshotTimeoutMs ?? 0, hooks?.postRestoreTimeoutMs ?? 0));
  if (!(spec.ttlAction in TtlAction)) throw invalid(`ttl_action ${spec.ttlAction} is not known.`);
  if (!((spec.idleAction ?? 0) in TtlAction)) {
    throw invalid(`idle_action ${spec.idleAction} is not known.`);
  }

  if (!((egress?.mode ?? 0) in EgressMode))
    throw invalid(`The egress mode ${egress?.mode} is not known.`);
  checkLabels(labels);
  checkSize(spec);
}

export function checkSize(spec: InstanceSpec): void {
  if (toBinary(InstanceSpecSchema, spec).length > MAX_SPEC_KIB << 10)
    throw invalid(
      `An instance's commands, variables, labels and network rules may take at most ${MAX_SPEC_KIB} KiB together. Put large values in a file.`,
    );
}

export function checkHookTimeout(timeoutMs: number): void {
  if (timeoutMs > MAX_HOOK_TIMEOUT_MS)
    throw invalid(`A hook's timeout is ${timeoutMs} ms, and the most is ${MAX_HOOK_TIMEOUT_MS}.`);
}

export function checkLabels(labels: Record<string, string>): void {
  const pairs = Object.entries(labels);
  if (pairs.length > MAX_LABELS || pairs.flat().some((text) => text.length > MAX_LABEL_LENGTH)) {
    throw invalid(`Give at most ${MAX_LABELS} labels, of up to ${MAX_LABEL_LENGTH} characters.`);
  }
}

/** The id of a new instance, as it is stored. */
export function unusedId(read: Queries, project: string, asked: string): string {
  const instanceId = asked.toUpperCase();
  const { wholeNode } = read;
  // Usage outlives an instance, and so do the tokens that are derived from its id.
  const wasAnothers = wholeNode.projects.usersOf(instanceId).some((it) => it !== project);
  if (!wholeNode.findInstance(instanceId) && !wasAnothers) return instanceId;
  throw invalid(`The instance id ${instanceId} has been used. Choose a new one.`);
}

function checkCommand(
  env: Record<string, string>,
  workdir: string,
  argvs: (string[] | undefined)[],
) {
  const badName = Object.keys(env).find((name) => name === "" || name.includes("="));
  if (badName !== undefined) throw invalid(`"${badName.split("=")[0]}=" cannot name a variable.`);
  if (workdir && !workdir.startsWith("/")) {
    throw invalid(`The working folder "${workdir}" must be an absolute path.`);
  }
  if (
    [workdir, ...Object.entries(env).flat(), ...argvs.flat()].some((text) => text?.includes("\0"))
  ) {
    throw invalid("A command, variable or folder holds a NUL character. Remove it.");
  }
}

export function checkMib(field: string, mib: bigint): void {
  if (mib < MIN_MIB || mib > MAX_MIB)
    throw invalid(`${field} is ${mib}, and must be from ${MIN_MIB} to ${MAX_MIB}.`);
}

export function resolveResources(asked: Resources | undefined, host: Host): Resources {
  const vcpu = asked?.vcpu || Math.min(DEFAULT_RESOURCES.vcpu, host.cpus);
  const memMib = asked?.memMib || BigInt(Math.min(DEFAULT_RESOURCES.memMib, host.memMib));
  const diskMib = asked?.diskMib || DEFAULT_RESOURCES.diskMib;
  checkMib("mem_mib", memMib);
  checkMib("disk_mib", diskMib);
  if (vcpu > host.cpus) {
    const message = `vcpu is ${vcpu}, and this host has ${host.cpus}. Ask for fewer.`;
    throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
  }
  if (memMib > host.memMib) {
    const message = `mem_mib is ${memMib}, and this node has ${host.memMib}. Ask for less.`;
    throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
  }
  return create(ResourcesSchema, { vcpu, memMib, diskMib });
}

type Need = [isAsked: unknown, what: string, isMet: (runtime: Runtime) => boolean];

const has = (capability: keyof Runtime["capabilities"]) => (it: Runtime) =>
  !!it.capabilities[capability];

function needsOf(spec: InstanceSpec): Need[] {
  const { allowHostPorts, allowNets, denyNets, none } = networkOf(spec);
  return [
    [
      mediationOf(spec),
      "mediated egress, which rules by name and secrets need",
      has("egressControl"),
    ],
    [allowHostPorts.length, "a network for allow_host_ports", has("nodeNetwork")],
    [allowNets.length, "a network for allow_nets", has("nodeNetwork")],
    [denyNets.length, "a firewall for deny_nets", has("nodeNetwork")],
    [none, "a firewall for network none", has("nodeNetwork")],
    [spec.mounts.length, "volumes and host folders", has("mounts")],
  ];
}

/** For an instance whose runtime has been chosen already. */
export function checkCanEnforce(spec: InstanceSpec, runtime: Runtime): void {
  const [, what] = needsOf(spec).find(([isAsked, , isMet]) => isAsked && !isMet(runtime)) ?? [];
  if (!what) return;
  throw new BaristaError(
    ErrorReason.CAPABILITY_MISSING,
    `The ${runtime.name} runtime lacks ${what}.`,
  );
}

/** The first runtime that has all that the request needs. */
export function chooseRuntime(request: CreateInstanceRequest, runtimes: Runtime[]): Runtime {
  const { spec } = request;
  const name = spec?.runtime;
  const needs: Need[] = [
    [name, `the name "${name}"`, (it) => it.name === name?.toLowerCase()],
    [request.requireHardwareIsolation, "hardware isolation", has("hardwareIsolation")],
    ...(spec ? needsOf(spec) : []),
    [spec?.process?.bare, "the commit that a build needs", has("commit")],
    [spec?.resources?.diskMib, "a quota for disk_mib", has("diskQuota")],
  ];
  const asked = needs.filter(([isAsked]) => isAsked);
  const candidates = name ? runtimes : runtimes.filter((it) => !it.needsNaming);
  if (candidates.length === 0) {
    const message = `This node has no runtime with walls that works. "sudo barista doctor" says why. To run the instance in Docker, with no walls, give it --runtime fake.`;
    throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
  }
  const runtime = candidates.find((it) => asked.every(([, , isMet]) => isMet(it)));
  if (runtime) return runtime;
  const wanted = asked.map(([, what]) => what).join(" and ");
  throw new BaristaError(
    ErrorReason.CAPABILITY_MISSING,
    `No runtime of this node has ${wanted}. "barista node info" lists what they have.`,
  );
}

/** Refuses a bundle, hash or architecture that the client pinned and this node would not use. */
export function checkPins(spec: InstanceSpec, resources: Resources, runtime: Runtime, host: Host) {
  const { bundleRef } = runtime;
  const imageDigest = spec.template?.oci?.digest ?? "";
  const hash = templateHash({ imageDigest, bundleRef, arch: host.arch, resources });
  const pins = [
    ["arch", spec.template?.arch, host.arch, ErrorReason.INVALID_SPEC],
    ["runtime_bundle_ref", spec.template?.runtimeBundleRef, bundleRef, ErrorReason.BUNDLE_MISMATCH],
    ["template_hash", spec.template?.templateHash, hash, ErrorReason.INVALID_SPEC],
  ] as const;
  for (const [field, pinned, actual, reason] of pins) {
    if (!pinned || pinned === actual) continue;
    const message = `template.${field} is "${pinned}", and here it would be "${actual}". Correct it or leave it empty.`;
    throw new BaristaError(reason, message);
  }
}
