import type { Bucket } from "../bucket/bucket.js";
import { BaristaError } from "../core/errors.js";
import type { Head } from "../gen/barista/journal/v1/bucket_pb.js";
import { ErrorReason, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Registry } from "./registry.js";

/**
 * For a collection: the heads that etcd names for other nodes' instances, besides those that it has found.
 * Only the owner knows the objects of one that is lost, so then nothing may be collected.
 */
export async function* headsElsewhere(
  { nodeId, registry, bucket }: { nodeId: string; registry: Registry; bucket: Bucket },
  found: Set<string>,
  signal: AbortSignal,
): AsyncIterable<Head> {
  for await (const { instance, head: name } of registry.all()) {
    const id = instance.spec.instanceId;
    // The head of one that is being destroyed goes before its entry changes.
    const isGone = instance.state === InstanceState.DESTROYED;
    if (!name || found.has(name) || instance.nodeId === nodeId || isGone) continue;
    const last = await bucket.lastHead(id, signal);
    if (last && last.name >= name) yield last.head;
    else if ((await registry.read(id))?.entry.head === name)
      throw new BaristaError(
        ErrorReason.OBJECT_STORE_UNAVAILABLE,
        `The bucket has lost the backup of ${id}, whose files a collection would remove. Run "barista backup ${id}", or destroy it.`,
      );
  }
}
