import type { MessageInitShape } from "@bufbuild/protobuf";
import { messageOf } from "../core/errors.js";
import { type NodeInfoSchema, SubstrateHealth } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Services } from "../instances/services.js";
import type { Runtime } from "../runtimes/runtime.js";

export interface Identity {
  nodeId: string;
  agentVersion: string;
}

export async function nodeInfo(
  identity: Identity,
  { host, sandboxes, capacity }: Services,
): Promise<MessageInitShape<typeof NodeInfoSchema>> {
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
