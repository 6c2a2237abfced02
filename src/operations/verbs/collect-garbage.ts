import {
  type CollectGarbageRequest,
  CollectGarbageRequestSchema,
} from "../../gen/barista/node/v1alpha1/images_pb.js";
import { checkNoStrays, imageNeeds } from "../image-needs.js";
import { condemn, deleteImages } from "../image-removal.js";
import type { Run } from "../run.js";
import { defineVerb } from "../verb.js";

export const collectGarbage = defineVerb({
  kind: "collect_garbage",
  request: CollectGarbageRequestSchema,

  admit() {},

  steps: [{ name: "choose-images", run: chooseImages }, deleteImages],

  finish() {},

  async undo() {},
});

async function chooseImages(run: Run<CollectGarbageRequest>): Promise<void> {
  const { services, request } = run;
  await checkNoStrays(services);
  const stored = await services.images.list();
  const { read } = services.journal;
  const needs = imageNeeds(read);
  const names = read.imageNames();

  const isNamed = (digest: string) => names.some((name) => name.digest === digest);
  const isGarbage = ({ digest }: { digest: string }) =>
    !needs.has(digest) && (request.all || !isNamed(digest));
  condemn(run, names.filter(isGarbage), stored.filter(isGarbage));
}
