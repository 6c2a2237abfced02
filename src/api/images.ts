import { create } from "@bufbuild/protobuf";
import {
  type ListImagesResponse,
  ListImagesResponseSchema,
} from "../gen/barista/node/v1alpha1/images_pb.js";
import { imageDigestOf } from "../instances/image-needs.js";
import type { Services } from "../instances/services.js";
import { idOf } from "../journal/records.js";

export async function listImages({ images, journal }: Services): Promise<ListImagesResponse> {
  const stored = await images.list();
  const names = journal.read.imageNames();
  const { records } = journal.read.instancesWithFiles();
  return create(ListImagesResponseSchema, {
    images: stored.map(({ digest, sizeBytes }) => ({
      digest,
      sizeBytes: BigInt(sizeBytes),
      names: names.filter((it) => it.digest === digest).map(({ name }) => name),
      instanceIds: records.filter((record) => imageDigestOf(record) === digest).map(idOf),
    })),
  });
}
