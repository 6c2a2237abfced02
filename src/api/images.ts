import { create } from "@bufbuild/protobuf";
import { EXISTING_STATES } from "../core/states.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import {
  type ListImagesResponse,
  ListImagesResponseSchema,
} from "../gen/barista/node/v1alpha1/images_pb.js";
import type { ImageStore } from "../images/image-store.js";
import type { Journal } from "../journal/journal.js";
import { idOf, imageDigestOf } from "../journal/records.js";

export async function listImages(
  journal: Journal,
  images: Pick<ImageStore, "list">,
  { seesAll, project }: Caller,
): Promise<ListImagesResponse> {
  const stored = (await images.list()).filter(
    ({ digest, isBuildCache }) =>
      !isBuildCache && (seesAll || journal.read.projects.hasImage(digest)),
  );
  const names = journal.read.of(project).imageNames();
  const users = [
    ...Array.from(journal.read.scanInstances(EXISTING_STATES), (it) => ({
      digest: imageDigestOf(it),
      id: idOf(it),
    })),
    ...Array.from(journal.read.scanManifests(), (it) => ({
      digest: imageDigestOf(it),
      id: it.snapshot.instanceId,
    })),
  ];
  return create(ListImagesResponseSchema, {
    images: stored.map(({ digest, sizeBytes }) => ({
      digest,
      sizeBytes: BigInt(sizeBytes),
      names: names.filter((it) => it.digest === digest).map(({ name }) => name),
      instanceIds: [
        ...new Set(users.filter((it) => it.digest === digest).map(({ id }) => id)),
      ].sort(),
    })),
  });
}
