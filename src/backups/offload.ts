// Takes a sleeping instance's files off the node's disk, once the bucket has them.
import { objectsOf, partsOf } from "../bucket/bucket.js";
import { required } from "../core/required.js";
import { GetInstanceRequestSchema, SnapshotTier } from "../gen/barista/node/v1alpha1/node_pb.js";
import { claim } from "../instances/admission/transitions.js";
import { amended } from "../instances/snapshot-catalog.js";
import { defineVerb, type Run } from "../instances/verb.js";
import { idOf, isOffloaded } from "../journal/records.js";
import { hasOtherReferences, LIST } from "../journal/snapshot-references.js";
import { isCurrent } from "./contents.js";
import type { Fetcher } from "./fetcher.js";
import type { Stores } from "./stores.js";

/** Reads back all that is about to be deleted here, and gives the name of its head. */
export async function readBack(
  { journal, bucket }: Stores,
  id: string,
  signal: AbortSignal,
): Promise<string> {
  const { name } = required(journal.read.heads.summary(id), "an uploaded instance's head");
  const parts = partsOf(required(journal.read.heads.find(id), "an uploaded instance's head"));
  const own = parts.filter(({ identity }) => !identity || identity.startsWith("layer "));
  await bucket.generation(signal);
  for (const object of new Set([name, ...own.flatMap(objectsOf)])) await bucket.get(object, signal);
  return name;
}

export function offloadVerb({ journal, snapshots }: Stores, fetcher: Fetcher) {
  async function deleteFiles({ target }: Run): Promise<void> {
    await target.destroy();
    for (const { snapshot } of journal.read.snapshots(target.id)) {
      // A fork may be fetching it again already.
      await fetcher.turns.take(snapshot.snapshotId, async () => {
        const manifest = journal.read.findSnapshot(snapshot.snapshotId);
        if (manifest && isOffloaded(manifest)) await snapshots.remove(snapshot.snapshotId);
      });
    }
  }

  return defineVerb({
    kind: "offload",
    request: GetInstanceRequestSchema,

    admit({ instanceId }, admission) {
      const { tx } = admission;
      const record = claim(admission, instanceId);
      if (!isCurrent(tx.read, record)) return admission.skip();
      tx.edit(idOf(record)).isOffloaded = true;
      for (const manifest of tx.read.snapshots(idOf(record))) {
        if (!hasOtherReferences(tx.read, manifest.snapshot.snapshotId, LIST))
          tx.putSnapshot(amended(manifest, { tier: SnapshotTier.OBJECT_STORE, compacted: false }));
      }
    },

    steps: [{ name: "delete-files", run: deleteFiles }],
    // What would not go is replaced when the instance is fetched.
    async undo() {},
  });
}
