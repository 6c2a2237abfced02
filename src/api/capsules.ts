import type { ServiceImpl } from "@connectrpc/connect";
import type { Capsules } from "../capsules/capsules.js";
import { totalBytesOf } from "../capsules/manifest.js";
import { noteChunk } from "../core/bulk-heap.js";
import type { Clock } from "../core/clock.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import type { CapsuleManifest, NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { requireCapsule } from "../instances/admission/capsule-spec.js";
import type { Journal } from "../journal/journal.js";
import type { CapsuleRecord } from "../journal/records.js";
import { checkCapsuleFits } from "../projects/quotas.js";

export interface CapsuleNeeds {
  journal: Journal;
  clock: Clock;
  capsules: Pick<Capsules, "receive" | "send">;
}

/** The bytes of each project's uploads that are under way. */
const arriving = new Map<string, bigint>();

export function capsuleCalls({ journal, clock, capsules }: CapsuleNeeds, { project }: Caller) {
  const { read } = journal;
  return {
    getCapsule: ({ capsuleId }) => requireCapsule(read, capsuleId).capsule,

    listCapsules({ lineageId }) {
      const all = read.projects.capsules();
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
      let ownBytes = 0n;
      const add = (bytes: bigint) => arriving.set(project, (arriving.get(project) ?? 0n) + bytes);
      function admit(manifest: CapsuleManifest): void {
        ownBytes = totalBytesOf(manifest);
        add(ownBytes);
        checkCapsuleFits(read, project, arriving.get(project) ?? 0n);
      }
      const keep = (record: CapsuleRecord) =>
        journal.commit((tx) => tx.projects.putCapsule(record));
      const receiving = capsules.receive(
        chunks(),
        project,
        { nowMs: clock.now(), signal, keep },
        admit,
      );
      return (await receiving.finally(() => add(-ownBytes))).capsule;
    },
  } satisfies Partial<ServiceImpl<typeof NodeAgent>>;
}
