import { BaristaError, invalid } from "../../core/errors.js";
import { isDigest, parseImageSource } from "../../core/image-source.js";
import type { RemoveImageRequest } from "../../gen/barista/node/v1alpha1/images_pb.js";
import { RemoveImageRequestSchema } from "../../gen/barista/node/v1alpha1/images_pb.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { ListedImage } from "../../images/image-store.js";
import type { ImageUsersNeeds } from "../image-needs.js";
import { checkNoStrays, imageNeeds } from "../image-needs.js";
import { condemn, deleteImagesStep } from "../steps/image-removal.js";
import type { Run } from "../verb.js";
import { defineVerb } from "../verb.js";

export function removeImageVerb(needs: ImageUsersNeeds) {
  const { journal, images } = needs;

  async function choose(run: Run<RemoveImageRequest>): Promise<void> {
    const { request } = run;
    await checkNoStrays(needs);
    const { project } = run.operation;
    const read = journal.read.of(project);
    const seesAll = run.stored.caller?.seesAll ?? true;
    const stored = (await images.list()).filter(
      ({ digest }) => seesAll || read.projects.hasImage(digest),
    );
    if (request.buildCache) return condemn(run, [], ownCache(project, stored));
    const allNames = read.imageNames();

    const target = readTarget(request.image);
    const named = allNames.find(({ name }) => name === target.name);
    const begins = named?.digest ?? target.digestPrefix;
    const found = stored.filter(({ digest }) => begins && digest.startsWith(begins));
    if (found.length > 1) throw invalid(`Several digests begin with ${begins}. Give more digits.`);
    const digest = named?.digest ?? found[0]?.digest;
    if (!digest) {
      const message = `There is no image "${request.image}" on the node. "barista images" lists them.`;
      throw new BaristaError(ErrorReason.TEMPLATE_NOT_FOUND, message);
    }

    const names = allNames.filter((it) => it.digest === digest);
    if (named && names.length > 1) return condemn(run, [named], []);
    const who = imageNeeds(seesAll ? journal.read : read).get(digest);
    if (who) {
      throw invalid(
        `Cannot remove ${request.image}: it is needed by ${who}. Destroy its instances, and delete their snapshots and templates first.`,
      );
    }
    const claims = journal.read.projects.imageClaims().filter((it) => it.digest === digest);
    const other = claims.find((it) => it.project !== project);
    if (other && seesAll)
      run.degrade(`its files are kept, because the project ${other.project} has it`);
    const isKept = other || imageNeeds(journal.read).has(digest);
    condemn(run, names, isKept ? [] : found);
    run.store((tx) => tx.projects.unclaimImage({ project, digest }));
  }

  function ownCache(project: string, stored: ListedImage[]): ListedImage[] {
    const claims = journal.read.projects.imageClaims();
    const kept = new Set(claims.flatMap((it) => (it.project === project ? [] : it.digest)));
    const needed = imageNeeds(journal.read);
    return stored.filter(
      ({ digest, isBuildCache }) => isBuildCache && !kept.has(digest) && !needed.has(digest),
    );
  }

  return defineVerb({
    kind: "remove_image",
    request: RemoveImageRequestSchema,
    admit: ({ image, buildCache }) => void (buildCache || readTarget(image)),
    steps: [{ name: "choose-images", run: choose }, deleteImagesStep(journal, images)],
  });
}

/** Bare digits may be either. As under Docker, a name comes first. */
function readTarget(typed: string): { name?: string; digestPrefix?: string } {
  const [, prefix, digits] = /^(sha256:)?([0-9a-f]{12,64})$/.exec(typed.trim().toLowerCase()) ?? [];
  const digestPrefix = digits && `sha256:${digits}`;
  if (digestPrefix && (prefix || isDigest(digestPrefix))) return { digestPrefix };
  const source = parseImageSource(digits ?? typed);
  if (source.kind === "registry" && source.digest) return { digestPrefix: source.digest };
  return { name: source.name, digestPrefix };
}
