import { readdir, readFile } from "node:fs/promises";
import { join } from "node:path";
import { legacyHookDecode } from "@exodus/bytes/encoding-lite.js";
import type { CallOptions, Connection } from "../client/connection.js";
import { PatternMatcher } from "../core/docker-syntax.js";
import { hasErrno, invalid, messageOf } from "../core/errors.js";
import { required } from "../core/required.js";
import type { BuildImageResponse, OciImageRef } from "../gen/barista/node/v1alpha1/node_pb.js";
import { locally } from "./files/copy.js";
import { type NetworkOptions, networkPolicy } from "./network.js";
import { outputOf } from "./output-of.js";
import { resourcesOf, type SizeOptions } from "./sizes.js";

export type BuildEvent = BuildImageResponse["event"];

/** The network and the sizes are those of the instances in which RUN runs. */
export interface BuildOptions extends CallOptions, NetworkOptions, SizeOptions {
  /** The name to give the image. A name that is in use moves to it. */
  name: string;
  /** The Dockerfile's path. The default is `Dockerfile` in the context. */
  file?: string;
  /** The Dockerfile's text, in place of a file. */
  dockerfile?: string;
  buildArgs?: Record<string, string>;
  /** The stage to build. The default is the last. */
  target?: string;
  /** Runs every step again. The default is false. */
  noCache?: boolean;
  /** Asks the registries for each FROM, although the node has the image. The default is false. */
  pull?: boolean;
  /** Called as each step begins, and with what it prints. */
  onEvent?: (event: BuildEvent) => void;
}

export async function build(
  connection: Connection,
  folder: string,
  options: BuildOptions,
): Promise<OciImageRef> {
  const { name, file = join(folder, "Dockerfile"), buildArgs, target, pull, signal } = options;
  const dockerfile = options.dockerfile ?? (await locally("read", file, () => readText(file)));
  const ignored =
    (await readIgnored(`${file}.dockerignore`)) ??
    (await readIgnored(join(folder, ".dockerignore")));
  const request = {
    ...{ dockerfile, name, buildArgs, target, pull },
    noCacheFromLine: options.noCache ? 1 : 0,
    network: networkPolicy(options),
    resources: resourcesOf(options),
    context: await uploadContext(connection, folder, ignored ?? new PatternMatcher([]), signal),
  };
  let image: OciImageRef | undefined;
  for await (const { event } of connection.stream(signal, (call) =>
    connection.rpc.buildImage(request, call),
  )) {
    if (event.case === "image") image = event.value;
    else options.onEvent?.(event);
  }
  return required(image, "the image of a build that has ended");
}

async function uploadContext(
  connection: Connection,
  folder: string,
  ignored: PatternMatcher,
  signal?: AbortSignal,
) {
  const paths: Buffer[] = [];
  async function walk(below: Buffer): Promise<void> {
    const at = Buffer.concat([Buffer.from(`${folder}/`), below]);
    const entries = await locally("read", `${at}`, () =>
      readdir(at, { encoding: "latin1", withFileTypes: true }),
    );
    for (const entry of entries.sort((a, b) => (a.name < b.name ? -1 : 1))) {
      const path = Buffer.concat([below, Buffer.from(`/${entry.name}`, "latin1")]);
      const name = path.toString().slice(2);
      const isIgnored = ignored.matches(name);
      if (!isIgnored && !entry.isSocket()) paths.push(path, Buffer.alloc(1));
      if (entry.isDirectory() && (!isIgnored || ignored.mayMatchUnder(name))) await walk(path);
    }
  }
  await walk(Buffer.from("."));

  let unreadable: unknown;
  async function* frames() {
    const args = ["-cf", "-", "-C", folder, "--no-recursion", "--null", "-T", "-"];
    try {
      for await (const chunk of outputOf("tar", args, Buffer.concat(paths))) yield { chunk };
    } catch (error) {
      unreadable = invalid(
        `The context ${folder} cannot be read (${messageOf(error)}). List what is not needed in .dockerignore.`,
      );
      throw error;
    }
  }
  const stored = await connection.rpc
    .uploadFiles(frames(), { signal })
    .catch((error) => Promise.reject(unreadable ?? error));
  return stored.digest;
}

async function readIgnored(path: string): Promise<PatternMatcher | undefined> {
  try {
    return new PatternMatcher((await readText(path)).split(/\r?\n/));
  } catch (error) {
    if (hasErrno(error, "ENOENT", "ENOTDIR")) return undefined;
    throw invalid(`${path} cannot be used: ${messageOf(error)}.`);
  }
}

async function readText(path: string): Promise<string> {
  return legacyHookDecode(await readFile(path));
}
