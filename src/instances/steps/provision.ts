import { create } from "@bufbuild/protobuf";
import { invalid } from "../../core/errors.js";
import { GUEST_PORT } from "../../core/guest-layout.js";
import { required } from "../../core/required.js";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { BootstrapSchema } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import type { Caller } from "../../gen/barista/journal/v1/journal_pb.js";
import type { InstanceSpec, OciImageRef } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { ProcessSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { Grant } from "../../gen/barista/node/v1alpha1/projects_pb.js";
import type { ImageStore, PullOptions, StoredImage } from "../../images/image-store.js";
import type { Journal } from "../../journal/journal.js";
import { checkImageSource } from "../../projects/privileges.js";
import { checkImageFits } from "../../projects/quotas.js";
import { newToken } from "../secrets.js";
import type { Run, Step } from "../verb.js";

// The steps of a create. A start repeats them, which retries a create that failed and otherwise
// finds nothing to do.

export interface ImageNeeds {
  journal: Journal;
  images: Pick<ImageStore, "get" | "pull">;
}

export function fetchImageStep(needs: ImageNeeds): Step {
  return {
    name: "fetch-image",
    isPlanned: (_, { tx, draft }) => !tx.edit(draft.operation.instanceId).bootstrap,
    async run(run) {
      const { instance, creator } = run.target.record;
      const { spec } = instance;
      const { config } = await ensureImage(
        run,
        needs,
        required(spec.template?.oci, "an instance's image"),
        creator,
      );
      const resolved = resolveBootstrap(spec, config);
      run.store((tx) => {
        tx.edit(run.target.id).bootstrap = resolved;
      });
    },
  };
}

/** The image, which is fetched if the node lacks it. It is the operation's project's from here on. */
export async function ensureImage(
  run: Run,
  needs: ImageNeeds,
  { image, digest }: OciImageRef,
  caller: Caller | undefined,
): Promise<StoredImage> {
  const options = { ...pullOptionsOf(run, needs, caller), digest };
  if (options.claimant?.has(digest) === false) await needs.images.pull(image, options);
  for (;;) {
    const present = await needs.images.get(digest);
    if (present) return claimImage(run, needs, present);
    // This may join an earlier pull just as its image is removed, hence the second look.
    await needs.images.pull(image, options);
  }
}

export function claimImage(run: Run, { journal }: ImageNeeds, image: StoredImage): StoredImage {
  const claim = { ...image, project: run.operation.project };
  checkImageFits(journal.read, claim);
  run.store((tx) => tx.projects.claimImage(claim));
  return image;
}

/** A pull has the rights of whoever asked for it. */
export function pullOptionsOf(run: Run, { journal }: ImageNeeds, caller?: Caller): PullOptions {
  const { project } = run.operation;
  const has = (digest: string) => journal.read.of(project).projects.hasImage(digest);
  return {
    signal: run.signal,
    onProgress: run.showProgress,
    claimant: caller && !caller.isAdmin ? { project, has } : undefined,
    isAnonymous: caller && !caller.grants.includes(Grant.REGISTRY_LOGIN),
    checkSource: caller && ((source) => checkImageSource(caller, source)),
  };
}

export function makeDisk({ target, signal }: Run): Promise<void> {
  return target.runtime.create(target.sandbox, signal);
}

/** Every instance is promised these without asking, so their absence cannot be a refusal. */
export function reportMissingProtections(run: Run): void {
  const { name, capabilities } = run.target.runtime;
  if (!capabilities.nodeNetwork) {
    run.degrade(
      `the ${name} runtime does not wall off the network, so the instance may reach the host and its siblings`,
    );
  }
  if (!capabilities.diskQuota) run.degrade(`the ${name} runtime does not limit the disk's size`);
}

/** Lays the spec over the image's configuration, as Docker does. */
function resolveBootstrap(spec: InstanceSpec, image: StoredImage["config"]): Bootstrap {
  const { process = create(ProcessSchema), hooks } = spec;
  const startCmd = process.startCmd.length
    ? [...process.startCmd, ...process.args]
    : [...image.entrypoint, ...(process.args.length ? process.args : image.cmd)];
  const staysUp = process.staysUp || process.bare;
  if (startCmd.length === 0 && !staysUp) {
    throw invalid(
      "The image has no ENTRYPOINT or CMD. Give a command, as in: IMAGE -- sleep 1000.",
    );
  }
  return create(BootstrapSchema, {
    token: newToken(),
    port: GUEST_PORT,
    startCmd: process.bare ? [] : startCmd,
    staysUp,
    isBare: process.bare,
    readyCmd: process.readyCmd,
    env: { ...image.env, ...process.env },
    workdir: process.workdir || image.workdir,
    user: process.user || image.user,
    preSnapshot: { cmd: hooks?.preSnapshotCmd, timeoutMs: hooks?.preSnapshotTimeoutMs },
    postRestore: { cmd: hooks?.postRestoreCmd, timeoutMs: hooks?.postRestoreTimeoutMs },
  });
}
