import type { MessageInitShape } from "@bufbuild/protobuf";
import { messageOf } from "../core/errors.js";
import { type NodeInfoSchema, SubstrateHealth } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Capacity } from "../instances/admission/capacity.js";
import type { Host } from "../instances/host.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Runtime } from "../runtimes/runtime.js";

export interface NodeInfoNeeds {
  identity: {
    nodeId: string;
    agentVersion: string;
    fleet?: { bucket: string; advertise?: string };
  };
  host: Host;
  sandboxes: Sandboxes;
  capacity: Capacity;
}

/** Without `isProbed`, the runtimes' health is left out, and no substrate is asked. */
export async function nodeInfo(
  { identity, host, sandboxes, capacity }: NodeInfoNeeds,
  isProbed = true,
): Promise<MessageInitShape<typeof NodeInfoSchema>> {
  async function describe(runtime: Runtime) {
    const { name, capabilities, bundleRef: version } = runtime;
    const objectStoreSnapshots = !!identity.fleet && capabilities.capsuleExport;
    return {
      name,
      version,
      capabilities: { ...capabilities, objectStoreSnapshots },
      ...(isProbed && (await healthOf(runtime))),
    };
  }
  return {
    ...identity,
    arch: host.arch,
    cpuClass: host.cpuClass,
    runtimes: await Promise.all(sandboxes.runtimes.filter((it) => !it.isDormant).map(describe)),
    totalResources: capacity.total(),
    allocatableResources: capacity.allocatable(),
  };
}

function healthOf(runtime: Runtime) {
  return runtime.probe().then(
    (healthDetail) => ({ health: SubstrateHealth.HEALTHY, healthDetail }),
    (error) => ({ health: SubstrateHealth.UNREACHABLE, healthDetail: messageOf(error) }),
  );
}
