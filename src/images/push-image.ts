import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { BaristaError } from "../core/errors.js";
import type { RegistrySource } from "../core/image-source.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { dockerConfigPath } from "./credentials.js";
import { accessFlags, type FetchContext, mebibytes, skopeo, withProgress } from "./fetch-image.js";
import type { ImageConfig } from "./image-config.js";
import { tarOf, writeLayout } from "./layout.js";
import { TransferFailure } from "./transfer.js";

/** The store keeps no layers, so an image goes as one. It gives the digest in the registry. */
export async function pushImage(
  { rootfs, config }: { rootfs: string; config: ImageConfig },
  destination: RegistrySource,
  context: FetchContext,
): Promise<string> {
  const { name, registry } = destination;
  const packing = (bytes: number) => `Packing ${name}: ${mebibytes(bytes)}`;
  await withProgress("tar", tarOf(rootfs, "layer.tar"), context, packing);
  await writeLayout(context.workDir, join(context.workDir, "layer.tar"), config);

  const access = await accessFlags(destination, context, "--dest-");
  const flags = ["--quiet", "--retry-times=2", "--digestfile=digest", ...access];
  const sending = (bytes: number) => `Sending ${name}: ${mebibytes(bytes)}`;
  await skopeo(["copy", ...flags, "oci:layout:image", `docker://${name}`], context, sending).catch(
    (error) => {
      if (!(error instanceof TransferFailure)) throw error;
      const message = `${registry} did not take ${name} (${error.message}). Check the name, and run "docker login ${registry}" as the node's user if it needs a login. The node reads ${dockerConfigPath()}.`;
      throw new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
    },
  );
  return (await readFile(join(context.workDir, "digest"), "utf8")).trim();
}
