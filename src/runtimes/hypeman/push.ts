// Sends an unpacked image to hypeman's built-in registry, as one layer. skopeo could do it, but takes
// a bearer token only on its command line, where every user of the host can read it.
import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import type { Api } from "./api.js";
import { pack } from "./pack.js";
import { GO_ARCH } from "./server.js";

const OCI = "application/vnd.oci.image";

export interface Push {
  rootfs: string;
  repository: string;
  tag: string;
  /** An empty folder. */
  workDir: string;
  signal: AbortSignal;
}

/** Returns the digest of the pushed manifest. The image has no settings: the agent brings them. */
export async function push(api: Api, job: Push): Promise<string> {
  const { repository, workDir, signal } = job;
  const at = (name: string) => join(workDir, name);
  const { tar, gzipped } = await pack(job.rootfs, workDir, signal);
  const rootfs = { type: "layers", diff_ids: [await digestOf(tar)] };
  const config = { architecture: GO_ARCH, os: "linux", config: {}, rootfs };
  await writeFile(at("config"), JSON.stringify(config));

  async function upload(file: string, mediaType: string) {
    const digest = await digestOf(file);
    const begun = await api.send(`/v2/${repository}/blobs/uploads/`, { method: "POST", signal });
    const { pathname, search } = new URL(begun.headers.location ?? "", api.settings.url);
    const call = { method: "PUT", file, contentType: "application/octet-stream" } as const;
    await api.send(pathname + search, { ...call, query: { digest }, signal });
    return { mediaType, digest, size: (await stat(file)).size };
  }

  const manifest = {
    schemaVersion: 2,
    mediaType: `${OCI}.manifest.v1+json`,
    config: await upload(at("config"), `${OCI}.config.v1+json`),
    layers: [await upload(gzipped, `${OCI}.layer.v1.tar+gzip`)],
  };
  await writeFile(at("manifest"), JSON.stringify(manifest));
  const call = { method: "PUT", file: at("manifest"), contentType: manifest.mediaType } as const;
  await api.send(`/v2/${repository}/manifests/${job.tag}`, { ...call, signal });
  return digestOf(at("manifest"));
}

async function digestOf(file: string): Promise<string> {
  const hash = createHash("sha256");
  await pipeline(createReadStream(file), hash);
  return `sha256:${hash.digest("hex")}`;
}
