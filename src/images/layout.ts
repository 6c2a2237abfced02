import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { link, mkdir, stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { OCI_ARCH } from "../host/machine.js";
import { type ImageConfig, toOciConfig } from "./image-config.js";

const MEDIA = "application/vnd.oci.image";

export async function hashOfFile(path: string | Buffer): Promise<string> {
  const hash = createHash("sha256");
  await pipeline(createReadStream(path), hash);
  return hash.digest("hex");
}

export const TAR_FLAGS = [
  ...["--format=posix", "--numeric-owner", "--xattrs"],
  ...["--xattrs-include=user.*", "--xattrs-include=security.capability"],
];

/** The arguments of tar that pack a folder. The same files always give the same archive. */
export function tarOf(folder: string, archive: string, ...more: string[]): string[] {
  const steady = [
    "--sort=name",
    "--pax-option=exthdr.name=%d/PaxHeaders/%f,delete=atime,delete=ctime",
  ];
  return ["-cf", archive, ...TAR_FLAGS, ...steady, ...more, "-C", folder, "."];
}

/** Makes `layout:image` in the work folder, with a tar as its one layer. umoci would compress that. */
export async function writeLayout(workDir: string, tar: string, config: ImageConfig) {
  const layout = join(workDir, "layout");
  const blobs = join(layout, "blobs/sha256");
  await mkdir(blobs, { recursive: true });
  async function addJson(kind: string, content: object) {
    const bytes = Buffer.from(JSON.stringify(content));
    const hash = createHash("sha256").update(bytes).digest("hex");
    await writeFile(join(blobs, hash), bytes);
    return { mediaType: `${MEDIA}.${kind}.v1+json`, digest: `sha256:${hash}`, size: bytes.length };
  }

  const hash = await hashOfFile(tar);
  await link(tar, join(blobs, hash));
  const layer = {
    mediaType: `${MEDIA}.layer.v1.tar`,
    digest: `sha256:${hash}`,
    size: (await stat(tar)).size,
  };
  const manifest = await addJson("manifest", {
    schemaVersion: 2,
    mediaType: `${MEDIA}.manifest.v1+json`,
    config: await addJson("config", {
      architecture: OCI_ARCH,
      os: "linux",
      config: toOciConfig(config),
      rootfs: { type: "layers", diff_ids: [layer.digest] },
    }),
    layers: [layer],
  });
  const annotations = { "org.opencontainers.image.ref.name": "image" };
  const index = { schemaVersion: 2, manifests: [{ ...manifest, annotations }] };
  await writeFile(join(layout, "index.json"), JSON.stringify(index));
  await writeFile(join(layout, "oci-layout"), JSON.stringify({ imageLayoutVersion: "1.0.0" }));
}
