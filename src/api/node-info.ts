import type { MessageInitShape } from "@bufbuild/protobuf";
import { messageOf } from "../core/errors.js";
import { type NodeInfoSchema, SubstrateHealth } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Capacity } from "../instances/admission/capacity.js";
import type { Host } from "../instances/host.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Runtime } from "../runtimes/runtime.js";

export interface NodeInfoNeeds {
  identity: { nodeId: string; agentVersion: string };
  host: Host;
  sandboxes: Sandboxes;
  capacity: Capacity;
}

export async function nodeInfo({
  identity,
  host,
  sandboxes,
  capacity,
}: NodeInfoNeeds): Promise<MessageInitShape<typeof NodeInfoSchema>> {
  return {
    ...identity,
    arch: host.arch,
    cpuClass: host.cpuClass,
    runtimes: await Promise.all(sandboxes.runtimes.filter((it) => !it.isDormant).map(describe)),
    totalResources: capacity.total(),
    allocatableResources: capacity.allocatable(),
  };
}

async function describe(runtime: Runtime) {
  const health = await runtime.probe().then(
    (healthDetail) => ({ health: SubstrateHealth.HEALTHY, healthDetail }),
    (error) => ({ health: SubstrateHealth.UNREACHABLE, healthDetail: messageOf(error) }),
  );
  const { name, capabilities, bundleRef } = runtime;
  return { name, capabilities, version: bundleRef, ...health };
}
