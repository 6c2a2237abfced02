import { create } from "@bufbuild/protobuf";
import { BaristaError } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import { imageNameOf, madeImageRef } from "../../core/image-source.js";
import { required } from "../../core/required.js";
import {
  CommitInstanceRequestSchema,
  ErrorReason,
  OciImageRefSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { EMPTY_CONFIG, type ImageConfig } from "../../images/image-config.js";
import { digestFor, type MadeImages } from "../../images/made-images.js";
import { imageDigestOf, type Manifest } from "../../journal/records.js";
import type { Transaction } from "../../journal/transaction.js";
import { checkDiskIsLeft } from "../../projects/quotas.js";
import { takeSource } from "../admission/source.js";
import type { Sandboxes } from "../sandboxes.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import type { Copies } from "../steps/copies.js";
import { claimImage, type ImageNeeds } from "../steps/provision.js";
import { defineVerb, type Run, type Step } from "../verb.js";

interface Needs extends ImageNeeds {
  sandboxes: Sandboxes;
  catalog: SnapshotCatalog;
  copies: Copies;
  madeImages: Pick<MadeImages, "commit">;
  captureSource: Step;
}

/** Makes an image of the files in a snapshot, which is taken for it if the source is an instance. */
export function commitVerb(needs: Needs) {
  const { sandboxes, catalog, copies, images, madeImages } = needs;

  async function makeImage(run: Run): Promise<void> {
    const { sourceSnapshotId, workingCopyId } = run.notes;
    const source = catalog.get(sourceSnapshotId);
    const parent = required(await images.get(imageDigestOf(source)), "the source's image");
    const { digest } = required(run.operation.image, "the new image's digest");
    const isBuildCache = source.bootstrap?.isBare;
    const config = isBuildCache ? EMPTY_CONFIG : configOf(source, parent.config);
    const watcher = { signal: run.signal, onProgress: run.showProgress };
    await catalog.files.check(sourceSnapshotId, "disk", "quick");
    await copies.copyDisk(run, sourceSnapshotId, workingCopyId);
    const made = await sandboxes
      .runtimeOf(source)
      .snapshots?.readDisk?.(catalog.files.folder(workingCopyId, "disk"), parent.rootfs, (files) =>
        madeImages.commit(parent, files, { digest, config, isBuildCache }, watcher),
      );
    claimImage(run, needs, required(made, "the runtime's support for commits"));
  }

  function letGoOfSnapshots(run: Run, tx: Transaction): void {
    catalog.release(run, tx, run.notes.sourceSnapshotId);
    run.afterwards.push(() => catalog.removeLeftovers(run));
    catalog.eraseAfterwards(run);
  }

  return defineVerb({
    kind: "commit",
    request: CommitInstanceRequestSchema,
    isComposite: true,

    admit(request, admission) {
      const { tx, draft } = admission;
      request.name &&= imageNameOf(request.name);
      checkDiskIsLeft(tx.read, tx.read.project);
      const { content } = takeSource(admission, sandboxes, request, "commit");
      const { name, capabilities } = sandboxes.runtimeOf(content);
      if (!capabilities.commit) {
        const message = `The ${name} runtime cannot make an image of an instance. Make a template of it.`;
        throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
      }
      if (draft.notes.capture) draft.notes.capture.diskOnly = true;
      draft.notes.workingCopyId = newId();
      // It is chosen now, so that a collection spares the image, and a repeat of the step finds it.
      const digest = digestFor("commit", draft.operation.opId);
      draft.operation.image = create(
        OciImageRefSchema,
        madeImageRef(request.name || "unnamed", digest),
      );
    },

    steps: [needs.captureSource, { name: "make-image", run: makeImage }],

    finish(run, tx) {
      const { project, image } = run.operation;
      if (run.request.name && image) tx.nameImage(project, run.request.name, image);
      letGoOfSnapshots(run, tx);
    },

    async undo(run) {
      run.operation.image = undefined;
      run.store((tx) => letGoOfSnapshots(run, tx));
    },
  });
}

/** The instance's variables stay out of it, since they often hold keys. */
function configOf({ instance }: Manifest, image: ImageConfig): ImageConfig {
  const { startCmd = [], args = [], workdir, user } = instance.spec.process ?? {};
  return {
    ...image,
    entrypoint: startCmd.length > 0 ? startCmd : image.entrypoint,
    cmd: startCmd.length + args.length > 0 ? args : image.cmd,
    workdir: workdir || image.workdir,
    user: user || image.user,
    stopSignal: image.stopSignal ?? "",
  };
}
