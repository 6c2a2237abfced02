// Takes a sleeping instance's files off the node's disk, once the bucket has them.
import { objectsOf, partsOf } from "../bucket/bucket.js";
import { required } from "../core/required.js";
import { GetInstanceRequestSchema, SnapshotTier } from "../gen/barista/node/v1alpha1/node_pb.js";
import { claim } from "../instances/admission/transitions.js";
import { amended } from "../instances/snapshot-catalog.js";
import { defineVerb, type Run } from "../instances/verb.js";
import { idOf, isOffloaded } from "../journal/records.js";
import { hasOtherReferences, LIST } from "../journal/snapshot-references.js";
import { isCurrent, snapshotIdIn } from "./contents.js";
import type { Fetcher } from "./fetcher.js";
import type { Stores } from "./stores.js";

/** Reads back all that is about to be deleted here. It gives the head's name, and that of any object that is lost. */
export async function readBack(
  { journal: { read }, bucket }: Stores,
  id: string,
  signal: AbortSignal,
): Promise<{ name: string; lost?: string }> {
  const { name } = required(read.heads.summary(id), "an uploaded instance's head");
  const head = required(read.heads.find(id), "an uploaded instance's head");
  const gone = read
    .snapshots(id)
    .filter(isOffloaded)
    .map(({ snapshot }) => snapshot.snapshotId);
  const snapshots = head.snapshots.filter((it) => !gone.includes(snapshotIdIn(it)));
  const own = partsOf({ ...head, snapshots }).filter(
    ({ identity }) => !identity || identity.startsWith("layer "),
  );
  await bucket.generation(signal);
  for (const object of new Set([name, ...own.flatMap(objectsOf)])) {
    if (await bucket.findIntact(object, signal)) continue;
    // A later upload removes this one's head.
    return read.heads.summary(id)?.name === name ? { name, lost: object } : { name };
  }
  return { name };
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
      // One that is damaged has been left out.
      const sent = [
        record.pauseSnapshotId,
        ...(tx.read.heads.summary(idOf(record))?.snapshotIds ?? []),
      ];
      for (const manifest of tx.read.snapshots(idOf(record))) {
        const { snapshotId } = manifest.snapshot;
        if (sent.includes(snapshotId) && !hasOtherReferences(tx.read, snapshotId, LIST))
          tx.putSnapshot(amended(manifest, { tier: SnapshotTier.OBJECT_STORE, compacted: false }));
      }
    },

    steps: [{ name: "delete-files", run: deleteFiles }],
    // What would not go is replaced when the instance is fetched.
    async undo() {},
  });
}
