import { createHash } from "node:crypto";
import { lstat, mkdir } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { BaristaError, invalid } from "../core/errors.js";
import { type ImageSource, withAbsolutePath } from "../core/image-source.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { remove, unlessMissing } from "../host/files.js";
import { OCI_ARCH } from "../host/machine.js";
import { findProgram } from "../host/programs.js";
import { loginFlags } from "./credentials.js";
import { abortBeforeDiskFills } from "./disk-room.js";
import { type ImageConfig, ociConfigSchema, toImageConfig } from "./image-config.js";
import { parseJson } from "./parse-json.js";
import { wrongDigest, wrongPlatform } from "./pull-errors.js";
import { transfer } from "./transfer.js";

const OUR_PLATFORM = `linux/${OCI_ARCH}`;
const SAVED_FILE = "saved.tar";
const LOOPBACK = /^(localhost|127(\.\d{1,3}){3})(:\d+)?$/;

const platformSchema = z.object({ os: z.string(), architecture: z.string() });
const indexSchema = z.object({
  manifests: z.array(z.object({ platform: platformSchema.optional() })),
});

export interface FetchContext {
  /** An empty folder for everything that is written. The caller removes it. */
  workDir: string;
  signal: AbortSignal;
  stallMs: number;
  claimedBytes(): number;
  isAnonymous?: boolean;
  onProgress(text: string): void;
}

/** The digest of a source's manifest or index. It fails if that is not `wanted`. */
export async function resolveDigest(
  source: ImageSource,
  wanted: string | undefined,
  context: FetchContext,
): Promise<string> {
  return digestAt(await locate(source, wanted, context), source, wanted, context);
}

async function digestAt(
  location: string,
  source: ImageSource,
  wanted: string | undefined,
  context: FetchContext,
): Promise<string> {
  const args = ["inspect", "--raw", ...(await accessFlags(source, context)), location];
  const manifest = await skopeo(args, context, () => `Looking up ${source.name}`);
  const digest = `sha256:${createHash("sha256").update(manifest).digest("hex")}`;
  if (wanted && digest !== wanted) throw wrongDigest(source, digest, wanted);

  // An entry without a platform may suit any, and "unknown" marks an attestation.
  const platforms = parseJson(indexSchema, manifest)
    ?.manifests.map(({ platform }) => (platform ? nameOf(platform) : OUR_PLATFORM))
    .filter((name) => !name.includes("unknown"));
  if (platforms && !platforms.includes(OUR_PLATFORM)) {
    throw wrongPlatform(source, [...new Set(platforms)], OUR_PLATFORM);
  }
  return digest;
}

/** Fetches the image with this digest and unpacks it into the new folder `rootfs`. */
export async function fetchImage(
  source: ImageSource,
  digest: string,
  rootfs: string,
  context: FetchContext,
): Promise<ImageConfig> {
  const layout = join(context.workDir, "layout");
  await mkdir(layout);
  const fetching = (bytes: number) => `Fetching ${source.name}: ${mebibytes(bytes)}`;
  const flags = [
    "--quiet",
    "--remove-signatures",
    "--retry-times=2",
    // umoci 0.4 reads neither zstd nor Docker's manifests, so skopeo converts both on the way.
    "--format=oci",
    "--dest-compress-format=gzip",
    "--dest-compress-level=1",
    ...(await accessFlags(source, context, "--src-")),
  ];
  const location = await locate(source, digest, context);
  await skopeo(["copy", ...flags, location, "oci:layout:image"], context, fetching);
  // A local form cannot be copied by digest, and may have been rebuilt meanwhile.
  if (source.kind === "local") await digestAt(location, source, digest, context);
  await remove(join(context.workDir, SAVED_FILE));

  const configText = await skopeo(["inspect", "--config", "oci:layout:image"], context);
  const config = parseConfig(source, configText);
  if (nameOf(config) !== OUR_PLATFORM) throw wrongPlatform(source, [nameOf(config)], OUR_PLATFORM);

  await unpackLayout(source.name, rootfs, context);
  return toImageConfig(config);
}

/** Unpacks the work folder's layout into the new folder `rootfs`, and removes it. */
export async function unpackLayout(name: string, rootfs: string, context: FetchContext) {
  const unpacking = (bytes: number) => `Unpacking ${name}: ${mebibytes(bytes)}`;
  await withProgress(
    "umoci",
    ["raw", "unpack", "--image=layout:image", rootfs],
    context,
    unpacking,
  );
  // A whiteout can name the root folder itself.
  if (!(await unlessMissing(lstat(rootfs)))?.isDirectory()) {
    throw invalid(`${name} deletes its own root folder. Build it again.`);
  }
  await remove(join(context.workDir, "layout"));
}

/** Fetches only the configuration of the image with this digest. */
export async function fetchConfig(
  source: ImageSource,
  digest: string,
  context: FetchContext,
): Promise<ImageConfig> {
  const flags = await accessFlags(source, context);
  const location = await locate(source, digest, context);
  const text = await skopeo(["inspect", "--config", ...flags, location], context);
  if (source.kind === "local") await digestAt(location, source, digest, context);
  return toImageConfig(parseConfig(source, text));
}

function parseConfig(source: ImageSource, text: Buffer) {
  const config = parseJson(ociConfigSchema, text);
  if (!config) throw invalid(`${source.name} has no valid image configuration. Build it again.`);
  return config;
}

/** Where skopeo is to read the image. */
async function locate(source: ImageSource, digest: string | undefined, context: FetchContext) {
  if (source.kind === "registry") {
    return `docker://${digest ? `${source.repository}@${digest}` : source.name}`;
  }
  if (source.path) return withAbsolutePath(source.name, process.cwd());

  // Before 1.14.2, skopeo speaks a fixed version of Docker's API, which newer daemons refuse.
  if (!findProgram("docker")) {
    const message = `${source.name} is read with the docker command. Install that on the node's host.`;
    throw new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
  }
  const name = source.name.slice(source.name.indexOf(":") + 1);
  const saving = (bytes: number) => `Reading ${source.name}: ${mebibytes(bytes)}`;
  await withProgress("docker", ["save", `--output=${SAVED_FILE}`, "--", name], context, saving);
  return `docker-archive:${SAVED_FILE}`;
}

/** skopeo's flags for a registry: its login, and plain HTTP if it is on the loopback. */
export async function accessFlags(source: ImageSource, context: FetchContext, prefix = "--") {
  if (source.kind === "local") return [];
  const { workDir: cwd, signal, stallMs } = context;
  const login = context.isAnonymous
    ? [`${prefix}no-creds`]
    : await loginFlags(source.registry, { cwd, signal, stallMs, onTick() {} });
  return LOOPBACK.test(source.registry) ? [`${prefix}tls-verify=false`, ...login] : login;
}

type Describe = (writtenBytes: number) => string;

export function skopeo(
  args: string[],
  context: FetchContext,
  describe?: Describe,
): Promise<Buffer> {
  // Trust comes from the digest, as in Docker, so the host needs no signature policy.
  const flags = ["--insecure-policy", "--tmpdir=."];
  return withProgress("skopeo", [...flags, ...args], context, describe);
}

/** The programs run inside the work folder, because an image's path cannot hold a colon. */
export function withProgress(
  program: string,
  args: string[],
  { workDir, signal, stallMs, onProgress, claimedBytes }: FetchContext,
  describe?: Describe,
): Promise<Buffer> {
  const onTick = (bytes: number) => describe && onProgress(describe(bytes));
  onTick(0);
  return abortBeforeDiskFills(workDir, claimedBytes, (noRoom) => {
    const either = AbortSignal.any([signal, noRoom]);
    return transfer(program, args, { cwd: workDir, signal: either, stallMs, onTick });
  });
}

function nameOf(platform: z.infer<typeof platformSchema>): string {
  return `${platform.os}/${platform.architecture}`;
}

export function mebibytes(bytes: number): string {
  return `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}
