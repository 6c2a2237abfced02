import { create } from "@bufbuild/protobuf";
import { BaristaError } from "../../core/errors.js";
import { imageNameOf, parseImageSource } from "../../core/image-source.js";
import { required } from "../../core/required.js";
import {
  ErrorReason,
  OciImageRefSchema,
  PushImageRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { Grant } from "../../gen/barista/node/v1alpha1/projects_pb.js";
import type { ImageStore } from "../../images/image-store.js";
import { type ImageNeeds, pullOptionsOf } from "../steps/provision.js";
import { defineVerb } from "../verb.js";

export function pushVerb(needs: ImageNeeds & { images: Pick<ImageStore, "push"> }) {
  return defineVerb({
    kind: "push",
    request: PushImageRequestSchema,

    admit(request, { tx, draft }) {
      // An operation's image is spared by every removal.
      draft.operation.image = tx.read.imageNamed(parseImageSource(request.image).name);
      if (!draft.operation.image) {
        const message = `There is no image "${request.image}". "barista images" lists them.`;
        throw new BaristaError(ErrorReason.TEMPLATE_NOT_FOUND, message);
      }
      request.destination = imageNameOf(request.destination || request.image);
    },

    steps: [
      {
        name: "send-image",
        async run(run) {
          const { digest } = required(run.operation.image, "the image to push");
          const destination = parseImageSource(run.request.destination);
          if (destination.kind !== "registry") return;
          const { caller } = run.stored;
          const isAnonymous = caller && !caller.grants.includes(Grant.REGISTRY_PUSH);
          const options = { ...pullOptionsOf(run, needs, caller), isAnonymous };
          const pushed = await needs.images.push(digest, destination, options);
          run.operation.image = create(OciImageRefSchema, {
            image: destination.name,
            digest: pushed,
          });
        },
      },
    ],
  });
}
