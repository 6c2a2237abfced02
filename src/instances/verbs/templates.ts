import { create, fromBinary } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { BaristaError, invalid } from "../../core/errors.js";
import { checkName } from "../../core/names.js";
import { TemplateRecordSchema } from "../../gen/barista/journal/v1/journal_pb.js";
import {
  type CreateTemplateRequest,
  CreateTemplateRequestSchema,
  DeleteTemplateRequestSchema,
  ErrorReason,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../../journal/queries.js";
import type { OperationRecord } from "../../journal/records.js";
import { byTemplate, deleteIfLast } from "../../journal/snapshot-references.js";
import { takeSource } from "../admission/source.js";
import { checkLabels } from "../admission/spec-checks.js";
import type { Sandboxes } from "../sandboxes.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import { hasMemory } from "../snapshot-catalog.js";
import type { Run, Step } from "../verb.js";
import { defineVerb } from "../verb.js";

interface Needs {
  sandboxes: Sandboxes;
  catalog: SnapshotCatalog;
  captureSource: Step;
}

export function createTemplateVerb({ sandboxes, catalog, captureSource }: Needs) {
  async function checkFiles({ notes: { sourceSnapshotId }, operation }: Run): Promise<void> {
    await catalog.files.check(sourceSnapshotId, "disk", "quick");
    if (hasMemory(catalog.get(sourceSnapshotId)))
      await catalog.files.check(sourceSnapshotId, "memory", "quick");
    operation.snapshotId = sourceSnapshotId;
  }

  return defineVerb({
    kind: "create_template",
    request: CreateTemplateRequestSchema,
    isComposite: true,

    admit(request, admission) {
      checkNewTemplate(admission.tx.read, request);
      takeSource(admission, sandboxes, request, "make a template of");
      const { capture } = admission.draft.notes;
      if (capture) capture.diskOnly = request.diskOnly;
      else if (request.diskOnly)
        throw invalid("Only a template of an instance can leave out the memory.");
    },

    steps: [captureSource, { name: "check-files", run: checkFiles }],

    finish(run, tx) {
      const { name, labels } = run.request;
      const snapshotId = run.notes.sourceSnapshotId;
      const { project } = run.operation;
      const replacedId = tx.read.of(project).findTemplate(name)?.snapshotId;
      tx.putTemplate(
        create(TemplateRecordSchema, {
          project,
          name,
          snapshotId,
          labels,
          createdAt: timestampFromMs(tx.nowMs),
        }),
      );
      if (!replacedId || replacedId === snapshotId) return;
      catalog.release(run, tx, replacedId, byTemplate(name));
      catalog.eraseAfterwards(run);
    },

    async undo(run) {
      catalog.eraseAfterwards(run);
      run.store((tx) => catalog.release(run, tx, run.notes.sourceSnapshotId));
    },
  });
}

export function deleteTemplateVerb({ catalog }: Pick<Needs, "catalog">) {
  return defineVerb({
    kind: "delete_template",
    request: DeleteTemplateRequestSchema,

    admit({ name }, { tx, draft }) {
      const template = tx.read.findTemplate(name.trim());
      if (!template) {
        const message = `There is no template "${name}". "barista template ls" lists them.`;
        throw new BaristaError(ErrorReason.TEMPLATE_NOT_FOUND, message);
      }
      tx.deleteTemplate(template);
      deleteIfLast(tx, template.snapshotId, byTemplate(template.name));
      draft.notes.snapshotId = template.snapshotId;
    },

    steps: [
      {
        name: "delete-files",
        run(run) {
          catalog.eraseAfterwards(run);
          return catalog.removeLeftovers(run);
        },
      },
    ],
  });
}

/** Puts the name as it is stored into the request. */
export function checkNewTemplate(read: Queries, request: CreateTemplateRequest): void {
  request.name = request.name.trim().toLowerCase();
  // E2B's API names one by an id when it is given no name.
  checkName(request.name, "a template", { mayBeId: true });
  checkLabels(request.labels);
  checkNameIsFree(read, request.name, request.replace);
}

/** One that is being made cannot be replaced, because it would take the name back if it ended last. */
function checkNameIsFree(read: Queries, name: string, mayReplace: boolean): void {
  const creates = ({ operation, request }: OperationRecord) =>
    operation.kind === "create_template" &&
    fromBinary(CreateTemplateRequestSchema, request).name === name;
  const isBeingMade = read.of(read.project).openOperations().some(creates);
  if (!isBeingMade && (mayReplace || !read.findTemplate(name))) return;
  const message = isBeingMade
    ? `A template "${name}" is being made already. Try again when that has ended.`
    : `There is a template "${name}" already. Replace it, or choose another name.`;
  throw new BaristaError(ErrorReason.SNAPSHOT_NAME_CONFLICT, message);
}
