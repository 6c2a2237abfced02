// What rmi and gc share. One step chooses the images and drops their names, and the next deletes them.

import { create } from "@bufbuild/protobuf";
import { required } from "../../core/required.js";
import { RemovedSchema } from "../../gen/barista/node/v1alpha1/images_pb.js";
import type { ImageStore, ListedImage } from "../../images/image-store.js";
import type { Journal } from "../../journal/journal.js";
import type { ImageName } from "../../journal/queries.js";
import { imageNeeds } from "../image-needs.js";
import type { Run, Step } from "../verb.js";

/** Drops the names with the end of the current step, and leaves the images to `deleteImages`. */
export function condemn(run: Run, names: ImageName[], images: ListedImage[]): void {
  run.operation.removed = create(RemovedSchema, {
    imageNames: names.map(({ name }) => name),
    images: images.map(({ digest, sizeBytes }) => ({ digest, sizeBytes: BigInt(sizeBytes) })),
  });
  run.store((tx) => {
    for (const name of names) tx.unnameImage(name);
  });
}

export function deleteImagesStep(journal: Journal, images: Pick<ImageStore, "remove">): Step {
  async function run(run: Run): Promise<void> {
    const removed = required(run.operation.removed, "the chosen images");
    for (const { digest } of removed.images) {
      // Nothing is awaited between this look and the removal, so whoever comes later finds the image
      // gone, and fetches it again.
      const who = imageNeeds(journal.read).get(digest);
      const name = journal.read.imageNames().find((it) => it.digest === digest)?.name;
      if (who || name) {
        const why = who ? `needed by ${who}` : `named ${name}`;
        // Those may be another project's.
        const told = run.stored.caller?.seesAll === false ? "in use" : why;
        run.degrade(`the image ${digest} is kept, because it is now ${told}`);
        removed.images = removed.images.filter((image) => image.digest !== digest);
      } else {
        await images.remove(digest);
        const claims = journal.read.projects.imageClaims().filter((it) => it.digest === digest);
        for (const claim of claims) run.store((tx) => tx.projects.unclaimImage(claim));
      }
    }
  }
  return { name: "delete-images", run };
}
