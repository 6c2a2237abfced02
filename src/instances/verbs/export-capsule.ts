import { Code } from "@connectrpc/connect";
import type { Capsules } from "../../capsules/capsules.js";
import { BaristaError } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import {
  CapsuleStorage,
  DeleteCapsuleRequestSchema,
  ErrorReason,
  type ExportCapsuleRequest,
  ExportCapsuleRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../../journal/journal.js";
import type { CapsuleRecord } from "../../journal/records.js";
import type { Transaction } from "../../journal/transaction.js";
import { checkCapsuleFits, checkDiskIsLeft } from "../../projects/quotas.js";
import { requireCapsule } from "../admission/capsule-spec.js";
import { requireVolume } from "../admission/mounts.js";
import { takeSource } from "../admission/source.js";
import type { Sandboxes } from "../sandboxes.js";
import { hasMemory, type SnapshotCatalog } from "../snapshot-catalog.js";
import type { Copies } from "../steps/copies.js";
import { defineVerb, type Run, type Step } from "../verb.js";

interface Needs {
  journal: Journal;
  sandboxes: Sandboxes;
  catalog: SnapshotCatalog;
  copies: Copies;
  capsules: Pick<Capsules, "pack" | "remove">;
  captureSource: Step;
}

export function checkIsLocal(storage: CapsuleStorage): void {
  if (storage === CapsuleStorage.UNSPECIFIED || storage === CapsuleStorage.LOCAL_DIR) return;
  const message =
    "A capsule is kept on the node, or in a file. For a bucket, start the node with --store.";
  throw new BaristaError(ErrorReason.OBJECT_STORE_UNAVAILABLE, message);
}

/** Makes a capsule of a snapshot, which is taken for it if the source is an instance. */
export function exportCapsuleVerb({
  journal,
  sandboxes,
  catalog,
  copies,
  capsules,
  captureSource,
}: Needs) {
  async function pack(run: Run<ExportCapsuleRequest>): Promise<void> {
    const { files } = catalog;
    const { sourceSnapshotId, workingCopyId } = run.notes;
    const source = catalog.get(sourceSnapshotId);
    // No compaction takes files away from a working copy.
    await files.check(sourceSnapshotId, "disk", "quick");
    await copies.copyDisk(run, sourceSnapshotId, workingCopyId);
    if (hasMemory(source)) {
      await files.check(sourceSnapshotId, "memory", "thorough");
      await files.copy(sourceSnapshotId, workingCopyId, "memory", run.signal);
      await copies.expandMemory(run, workingCopyId);
    }
    const folders = {
      memory: hasMemory(source) ? files.folder(workingCopyId, "memory") : undefined,
      disk: files.folder(workingCopyId, "disk"),
      isHostsDisk: !!sandboxes.runtimeOf(source).snapshots?.readDisk,
    };
    const { mounts } = source.instance.spec;
    const names = mounts.flatMap(({ source }) => (source.case === "volume" ? source.value : []));
    const { withVolumes } = run.request;
    const read = journal.read.of(run.operation.project);
    const volumes = withVolumes ? names.map((name) => requireVolume(read, name)) : [];
    const keep = ({ capsule }: CapsuleRecord) =>
      checkCapsuleFits(read, capsule.project, capsule.totalSizeBytes);
    const record = await capsules.pack(source, folders, volumes, {
      nowMs: run.clock.now(),
      signal: run.signal,
      keep,
    });
    const left = mounts.filter(({ source }) => !withVolumes || source.case !== "volume");
    if (left.length > 0)
      run.degrade(
        `the capsule lacks the files that are mounted at ${left.map((it) => it.path).join(", ")}`,
      );
    run.operation.capsuleId = record.capsule.capsuleId;
    run.store((tx) => tx.projects.putCapsule(record));
  }

  function letGoOfSnapshots(run: Run, tx: Transaction): void {
    catalog.release(run, tx, run.notes.sourceSnapshotId);
    run.afterwards.push(() => catalog.removeLeftovers(run));
    catalog.eraseAfterwards(run);
  }

  return defineVerb({
    kind: "export_capsule",
    request: ExportCapsuleRequestSchema,
    isComposite: true,

    admit({ source, snapshotId: sourceSnapshotId, tier }, admission) {
      const { tx, draft } = admission;
      checkIsLocal(tier);
      checkDiskIsLeft(tx.read, tx.read.project);
      takeSource(admission, sandboxes, { source, sourceSnapshotId }, "export");
      draft.notes.workingCopyId = newId();
    },

    steps: [captureSource, { name: "pack", run: pack }],
    finish: letGoOfSnapshots,
    undo: async (run) => run.store((tx) => letGoOfSnapshots(run, tx)),
  });
}

export function deleteCapsuleVerb({ journal, catalog, capsules }: Needs) {
  return defineVerb({
    kind: "delete_capsule",
    request: DeleteCapsuleRequestSchema,

    admit(request, { tx, draft }) {
      const record = requireCapsule(tx.read, request.capsuleId);
      const { capsuleId } = record.capsule;
      const user = tx.read
        .of(tx.read.project)
        .openOperations()
        .find((it) => it.operation.capsuleId === capsuleId);
      if (user) {
        const message = `The operation ${user.operation.opId} is at work on the capsule. Try again when it has ended.`;
        throw new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.FailedPrecondition });
      }
      draft.operation.capsuleId = capsuleId;
      tx.projects.deleteCapsule(record);
    },

    steps: [
      {
        name: "delete-files",
        async run(run) {
          const { project, capsuleId } = run.operation;
          await capsules.remove(
            run.operation,
            () => !!journal.read.of(project).projects.findCapsule(capsuleId),
          );
          catalog.eraseAfterwards(run);
        },
      },
    ],
  });
}
