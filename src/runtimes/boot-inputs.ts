import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { toBinary } from "@bufbuild/protobuf";
import type { BundleFiles, BundleStore } from "../bundles/index.js";
import { BOOTSTRAP_FILE } from "../core/guest-layout.js";
import { type Bootstrap, BootstrapSchema } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import type { ImageStore } from "../images/image-store.js";

/** What the node gives every runtime to make sandboxes from. */
export interface BootInputs {
  nodeId: string;
  bundles: BundleStore;
  images: ImageStore;
  /** The guest's half of the bundle. */
  guest: BundleFiles;
}

/** Writes the agent's settings into a folder for the guest. They hold its token, so only root may read them. */
export function writeBootstrap(folder: string, bootstrap: Bootstrap): Promise<void> {
  return writeFile(join(folder, BOOTSTRAP_FILE), toBinary(BootstrapSchema, bootstrap), {
    mode: 0o400,
  });
}
