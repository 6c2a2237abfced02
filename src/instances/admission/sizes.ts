// How an instance grows.
import { equals } from "@bufbuild/protobuf";
import { BaristaError, invalid } from "../../core/errors.js";
import {
  ErrorReason,
  type Resources,
  ResourcesSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { bootResourcesOf, type InstanceRecord } from "../../journal/records.js";
import type { Runtime } from "../../runtimes/runtime.js";
import type { Host } from "../host.js";
import { resolveResources } from "./spec-checks.js";

/** The sizes once those that are asked for are taken, or nothing if they stay as they are. */
export function grownResources(
  present: Resources,
  asked: Resources | undefined,
  runtime: Runtime,
  host: Host,
): Resources | undefined {
  const wanted = { ...present };
  for (const { name, localName } of ResourcesSchema.fields) {
    const field = localName as "vcpu" | "memMib" | "diskMib";
    const size = asked?.[field] || present[field];
    if (size < present[field])
      throw invalid(`${name} is ${present[field]}, and cannot shrink to ${size}. Ask for more.`);
    Object.assign(wanted, { [field]: size });
  }
  if (equals(ResourcesSchema, wanted, present)) return undefined;
  if (runtime.capabilities.resize) return resolveResources(wanted, host);
  const message = `The ${runtime.name} runtime cannot resize an instance. Make a new one.`;
  throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
}

export function setResources(record: InstanceRecord, resources: Resources): void {
  record.instance.bootResources = bootResourcesOf(record);
  record.instance.resources = resources;
}

/** What of the instance's size its memory will not have until a cold boot. */
export function awaitsColdBoot(
  record: Pick<InstanceRecord, "instance">,
  runtime: Runtime,
): string | undefined {
  const [booted, { resources }] = [bootResourcesOf(record), record.instance];
  if (equals(ResourcesSchema, booted, resources)) return undefined;
  if (!runtime.capabilities.liveResize)
    return `the ${runtime.name} runtime needs a cold boot for the new sizes, so they wait for the next stop and start`;
  if (booted.vcpu === resources.vcpu) return undefined;
  return `programs can use ${resources.vcpu} CPUs, but count ${booted.vcpu} until the next cold boot`;
}
