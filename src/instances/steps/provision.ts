import { create } from "@bufbuild/protobuf";
import { invalid } from "../../core/errors.js";
import { GUEST_PORT } from "../../core/guest-layout.js";
import { required } from "../../core/required.js";
import { type Bootstrap, BootstrapSchema } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import {
  type InstanceSpec,
  type OciImageRef,
  ProcessSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { StoredImage } from "../../images/image-store.js";
import type { Run } from "../run.js";
import { sandboxOf } from "../sandboxes.js";
import { newToken } from "../secrets.js";
import type { Services } from "../services.js";
import type { Step } from "../verb.js";
import { stopSignalOf } from "./stop-signal.js";

// The steps of a create. A start repeats them, which retries a create that failed and otherwise
// finds nothing to do.

export const fetchImage: Step = {
  name: "fetch-image",
  isPlanned: (_, { tx, draft }) => !tx.edit(draft.operation.instanceId).bootstrap,
  async run(run) {
    const { instance } = run.record;
    const oci = required(instance.spec.template?.oci, "an instance's image");
    const { config } = await ensureImage(run, oci);
    const resolved = resolveBootstrap(instance.spec, config);
    run.store((tx) => {
      tx.edit(run.instanceId).bootstrap = resolved;
    });
  },
};

/** The image, which is fetched if the node lacks it. */
export async function ensureImage(run: Run, { image, digest }: OciImageRef): Promise<StoredImage> {
  const { images } = run.services;
  for (;;) {
    const present = await images.get(digest);
    if (present) return present;
    // This may join an earlier pull just as its image is removed, hence the second look.
    await images.pull(image, { digest, signal: run.signal, onProgress: run.showProgress });
  }
}

export const provision: Step = {
  name: "provision",
  async run(run) {
    const making = run.runtime.create(sandboxOf(run.record), run.signal);
    await Promise.all([making, updateFirewall(run.services)]);
    if (run.operation.kind !== "create") return;
    reportMissingProtections(run);
    // A bad one is reported now, and not only at a stop that nobody may be watching.
    await stopSignalOf(run);
  },
};

/** Every instance is promised these without asking, so their absence cannot be a refusal. */
function reportMissingProtections(run: Run): void {
  const { name, capabilities } = run.runtime;
  if (!capabilities.nodeNetwork) {
    run.degrade(
      `the ${name} runtime does not wall off the network, so the instance may reach the host and its siblings`,
    );
  }
  if (!capabilities.diskQuota) run.degrade(`the ${name} runtime does not limit the disk's size`);
}

/** Makes the firewall's openings those of the instances that exist. */
export async function updateFirewall({ network, journal }: Services): Promise<void> {
  await network?.allow(() =>
    journal.read
      .instancesWithOpenings()
      .flatMap(({ address, instance: { spec } }) =>
        spec.network ? { address, policy: spec.network } : [],
      ),
  );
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
