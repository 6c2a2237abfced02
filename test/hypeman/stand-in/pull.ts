import { createHash } from "node:crypto";
import type { RegistrySource } from "../../../src/core/image-source.js";
import { run } from "../../../src/host/programs.js";
import { ApiError, internalError, notFound } from "./route.js";

export const ARCH = process.arch === "x64" ? "amd64" : process.arch;
export const PLATFORM = `linux/${ARCH}`;
export const OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json";

const LOOPBACK = /^(localhost|127\.0\.0\.1):\d+$/;
const MANIFEST_TYPES = [
  OCI_MANIFEST,
  "application/vnd.oci.image.index.v1+json",
  "application/vnd.docker.distribution.manifest.v2+json",
  "application/vnd.docker.distribution.manifest.list.v2+json",
];

interface Index {
  manifests?: { digest: string; platform?: { os: string; architecture: string } }[];
}

export const digestOf = (data: Buffer) =>
  `sha256:${createHash("sha256").update(data).digest("hex")}`;

export const tagOf = ({ name, repository }: RegistrySource) => name.slice(repository.length + 1);

/** The digest of this platform's manifest, even if the name is that of an index. */
export async function resolve(source: RegistrySource, login?: string): Promise<string> {
  const { registry, repository, digest } = source;
  // No test may reach a registry but its own.
  if (!LOOPBACK.test(registry)) throw notFound("image");
  const path = `${repository.slice(registry.length)}/manifests/${digest ?? tagOf(source)}`;
  const response = await fetch(`http://${registry}/v2${path}`, {
    headers: {
      accept: MANIFEST_TYPES.join(),
      ...(login && { authorization: `Basic ${btoa(login)}` }),
    },
    redirect: "error",
    signal: AbortSignal.timeout(5000),
  });
  const manifest = Buffer.from(await response.arrayBuffer());
  if (response.status === 404) throw notFound("image");
  if (response.status === 429) throw new ApiError(429, "rate_limited", "the registry is busy");
  if (!response.ok) throw internalError("failed to create image");

  const { manifests }: Index = JSON.parse(manifest.toString());
  if (!manifests) return digestOf(manifest);
  const ours = manifests.find(
    ({ platform }) => `${platform?.os}/${platform?.architecture}` === PLATFORM,
  );
  if (!ours) throw notFound(`image for ${PLATFORM}`);
  return ours.digest;
}

/** Copies an image from a registry to a reference of the form `oci:DIR:TAG`. */
export async function download(name: string, to: string, signal: AbortSignal, login?: string) {
  const flags = ["--format=oci", "--src-tls-verify=false"];
  flags.push(login ? `--src-creds=${login}` : "--src-no-creds");
  await run("skopeo", ["--insecure-policy", "copy", ...flags, `docker://${name}`, to], { signal });
}
