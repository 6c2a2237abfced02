import { create } from "@bufbuild/protobuf";
import { invalid } from "../../core/errors.js";
import { GUEST_PORT } from "../../core/guest-layout.js";
import { required } from "../../core/required.js";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { BootstrapSchema } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import type { InstanceSpec, OciImageRef } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { ProcessSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { ImageStore, StoredImage } from "../../images/image-store.js";
import { newToken } from "../secrets.js";
import type { Run, Step } from "../verb.js";

// The steps of a create. A start repeats them, which retries a create that failed and otherwise
// finds nothing to do.

type Images = Pick<ImageStore, "get" | "pull">;

export function fetchImageStep(images: Images): Step {
  return {
    name: "fetch-image",
    isPlanned: (_, { tx, draft }) => !tx.edit(draft.operation.instanceId).bootstrap,
    async run(run) {
      const { spec } = run.target.record.instance;
      const { config } = await ensureImage(
        run,
        images,
        required(spec.template?.oci, "an instance's image"),
      );
      const resolved = resolveBootstrap(spec, config);
      run.store((tx) => {
        tx.edit(run.target.id).bootstrap = resolved;
      });
    },
  };
}

/** The image, which is fetched if the node lacks it. */
export async function ensureImage(
  run: Run,
  images: Images,
  { image, digest }: OciImageRef,
): Promise<StoredImage> {
  for (;;) {
    const present = await images.get(digest);
    if (present) return present;
    // This may join an earlier pull just as its image is removed, hence the second look.
    await images.pull(image, { digest, signal: run.signal, onProgress: run.showProgress });
  }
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
  if (startCmd.length === 0 && !process.staysUp) {
    throw invalid(
      "The image has no ENTRYPOINT or CMD. Give a command, as in: IMAGE -- sleep 1000.",
    );
  }
  return create(BootstrapSchema, {
    token: newToken(),
    port: GUEST_PORT,
    startCmd,
    staysUp: process.staysUp,
    readyCmd: process.readyCmd,
    env: { ...image.env, ...process.env },
    workdir: process.workdir || image.workdir,
    user: process.user || image.user,
    preSnapshot: { cmd: hooks?.preSnapshotCmd, timeoutMs: hooks?.preSnapshotTimeoutMs },
    postRestore: { cmd: hooks?.postRestoreCmd, timeoutMs: hooks?.postRestoreTimeoutMs },
  });
}
