import type { ServiceImpl } from "@connectrpc/connect";
import type { Capsules } from "../capsules/capsules.js";
import { totalBytesOf } from "../capsules/manifest.js";
import { noteChunk } from "../core/bulk-heap.js";
import type { Clock } from "../core/clock.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import type { CapsuleManifest, NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { requireCapsule } from "../instances/admission/capsule-spec.js";
import type { Journal } from "../journal/journal.js";
import { checkQuota } from "../projects/quotas.js";

export interface CapsuleNeeds {
  journal: Journal;
  clock: Clock;
  capsules: Pick<Capsules, "receive" | "send" | "remove">;
}

export function capsuleCalls({ journal, clock, capsules }: CapsuleNeeds, { project }: Caller) {
  const { read } = journal;
  const checkFits = (manifest: CapsuleManifest) =>
    checkQuota(read, project, "diskMib", (totalBytesOf(manifest) >> 20n) + 1n);

  return {
    getCapsule: ({ capsuleId }) => requireCapsule(read, capsuleId).capsule,

    listCapsules({ lineageId }) {
      const all = read.projects.capsules().map(({ capsule }) => capsule);
      return {
        capsules: all.filter(
          (it) => !lineageId || it.manifest.lineageId === lineageId.toUpperCase(),
        ),
      };
    },

    async *downloadCapsule({ capsuleId }) {
      for await (const data of capsules.send(requireCapsule(read, capsuleId))) {
        noteChunk(data);
        yield { data };
      }
    },

    async uploadCapsule(frames, { signal }) {
      async function* chunks() {
        for await (const { data } of frames) {
          noteChunk(data);
          yield data;
        }
      }
      const record = await capsules.receive(
        chunks(),
        { project, nowMs: clock.now(), signal },
        checkFits,
      );
      if (read.projects.findCapsule(record.capsule.capsuleId)) return record.capsule;
      try {
        // Other uploads may have ended meanwhile.
        await journal.commit((tx) => {
          checkFits(record.capsule.manifest);
          tx.projects.putCapsule(record);
        });
      } catch (error) {
        await capsules.remove(record.capsule);
        throw error;
      }
      return record.capsule;
    },
  } satisfies Partial<ServiceImpl<typeof NodeAgent>>;
}
