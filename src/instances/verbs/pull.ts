import { create } from "@bufbuild/protobuf";
import { imageNameOf, parseImageSource } from "../../core/image-source.js";
import { required } from "../../core/required.js";
import type { OciImageRef, PullImageRequest } from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  OciImageRefSchema,
  PullImageRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { pullUpload } from "../../images/uploads.js";
import { checkDiskIsLeft } from "../../projects/quotas.js";
import { claimImage, ensureImage, type ImageNeeds, pullOptionsOf } from "../steps/provision.js";
import type { Run } from "../verb.js";
import { defineVerb } from "../verb.js";

export function pullVerb(needs: ImageNeeds) {
  const { journal, images } = needs;

  async function alreadyHere({ request, operation }: Run<PullImageRequest>) {
    const source = parseImageSource(request.image);
    const own = journal.read.of(operation.project);
    // A folder or an archive is read every time, since it may have been built again.
    if (source.kind === "local" || source.digest) return undefined;
    const known = own.imageNamed(source.name);
    if (!known || !(await images.get(known.digest))) return undefined;
    // No registry knows a name that was given here.
    const isAlias = known.image !== source.name;
    return request.ifMissing || isAlias ? known : undefined;
  }

  async function fetch(run: Run<PullImageRequest>): Promise<OciImageRef> {
    const { request, notes, operation, stored } = run;
    const { project } = operation;
    const source = parseImageSource(request.image);
    checkDiskIsLeft(journal.read, project);
    const options = pullOptionsOf(run, needs, stored.caller);
    const image = await (notes.uploadPath
      ? pullUpload(images, source.name, notes.uploadPath, options)
      : images.pull(request.image, options));
    const { digest } = claimImage(run, needs, image);
    return create(OciImageRefSchema, { image: source.name, digest });
  }

  return defineVerb({
    kind: "pull",
    request: PullImageRequestSchema,

    admit({ image, name }) {
      parseImageSource(image);
      if (name) imageNameOf(name);
    },

    steps: [
      {
        name: "fetch-image",
        async run(run) {
          run.operation.image = (await alreadyHere(run)) ?? (await fetch(run));
        },
      },
      {
        // Only now does the journal show who needs the image, so a removal may have come in between.
        name: "keep-image",
        async run(run) {
          const image = required(run.operation.image, "the pulled image");
          await ensureImage(run, needs, image, run.stored.caller);
        },
      },
    ],

    finish({ request, operation }, tx) {
      const image = required(operation.image, "the pulled image");
      const source = parseImageSource(request.image);
      // A pull by digest says nothing about where the tag points.
      if (source.kind === "local" || !source.digest)
        tx.nameImage(operation.project, source.name, image);
      if (request.name) tx.nameImage(operation.project, imageNameOf(request.name), image);
    },
  });
}
