import type { Connection } from "../client/connection.js";
import { type OperationOptions, perform } from "../client/operations.js";
import { invalid } from "../core/errors.js";
import type { Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import { type CreateOptions, newInstanceId } from "./create-options.js";
import { type NetworkChangeOptions, networkChange } from "./network.js";
import {
  instancePolicy,
  type PolicyOptions,
  type PortChangeOptions,
  portChanges,
  updateMask,
} from "./policy.js";
import { hasSizes, resourcesOf, type SizeOptions } from "./sizes.js";
import { mountsOf } from "./volumes.js";

/** A fork has its parent's spec, TTL, standby, ports and `wakeOnUse`, unless they are given here. */
export interface ForkOptions
  extends OperationOptions,
    PolicyOptions,
    PortChangeOptions,
    NetworkChangeOptions,
    SizeOptions,
    Pick<CreateOptions, "instanceId" | "mounts"> {
  /** Added to the parent's, or replacing those with the same key. */
  labels?: Record<string, string>;
  /** Likewise, for hooks and new commands. A running process keeps its environment. */
  env?: Record<string, string>;
  /** Fails instead of making a full copy of the memory. The default is false. */
  requireCow?: boolean;
  /** Fails instead of cold booting from the disk. The default is false. */
  requireMemory?: boolean;
}

type ForkSource = { sourceSnapshotId: string } | { sourceInstanceId: string } | { source: string };

/** Makes forks that all begin at the same moment of their source, and returns their ids. */
export async function fork(
  connection: Connection,
  source: ForkSource,
  count: number,
  options: ForkOptions,
): Promise<string[]> {
  const request = forkRequest(connection, source, count, options);
  if (count === 1)
    return [(await perform(connection, "forkInstance", request, options)).instanceId];
  const ids: string[] = [];
  function onPart(part: Operation): void {
    if (part.kind === "fork") ids.push(part.instanceId);
    options.onProgress?.(part);
  }
  await perform(connection, "forkInstance", request, { ...options, onPart });
  // The forks end in any order, but the node gives NAME-1 the lowest id.
  return ids.sort();
}

export function forkRequest(
  connection: Connection,
  source: ForkSource,
  count: number,
  options: ForkOptions,
) {
  if (!Number.isInteger(count) || count < 1 || count >= 2 ** 32) {
    throw invalid(`The count of forks is ${count}, and must be a whole number from 1 to 1000.`);
  }
  const { instanceId, idempotencyKey, labels, env, requireCow, requireMemory } = options;
  return {
    ...source,
    targetInstanceId: instanceId ?? (count === 1 ? newInstanceId(connection, idempotencyKey) : ""),
    policy: instancePolicy(options),
    policyMask: updateMask(options),
    portChanges: portChanges(options),
    resources: hasSizes(options) ? resourcesOf(options) : undefined,
    mounts: mountsOf(options.mounts),
    ...networkChange(options),
    ...{ count, labels, env, requireCow, requireMemory },
  };
}
