import { readFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { basename, dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { invalid } from "../core/errors.js";
import { COMMAND_FILE, type GuestCommand, nodeCommand } from "../core/guest-command.js";
import { BOOTSTRAP_FILE, GUEST_BOOT_DIR, GUEST_BUNDLE_DIR } from "../core/guest-layout.js";
import { sharedLibrariesOf } from "../host/libraries.js";
import { findProgram, missingProgram } from "../host/programs.js";
import type { BundleFiles } from "./bundle-file.js";

const LOADER_PRELOAD_LIST = "/etc/ld.so.preload";

/**
 * One V8 thread keeps the agent's share of a memory image down. No flag of V8's own belongs here: V8
 * would then refuse the code cache, both the agent's and that of Node's own modules.
 */
const NODE_FLAGS = ["--v8-pool-size=1"];

/** The half of a bundle that a sandbox sees: the agent, and all that it needs from this host. */
export async function guestFiles(): Promise<BundleFiles> {
  if (process.platform !== "linux") {
    throw invalid(
      `A guest bundle can be made only on Linux. Run "barista bundle DIR" there, and give a copy of DIR to "barista serve --guest-bundle".`,
    );
  }
  const tini = findProgram("tini-static");
  if (!tini) throw missingProgram("tini-static");
  const koffi = koffiAddon();
  const [forNode, forKoffi] = await Promise.all([
    sharedLibrariesOf(process.execPath),
    sharedLibrariesOf(koffi),
  ]);
  const builtIns = externalBuiltIns();
  const replace = Object.fromEntries(builtIns.map((path) => [path, movedIntoBundle(path)]));
  const relocated = (source: string) => (builtIns.length > 0 ? { source, replace } : source);
  // Where both need a library, Node.js has loaded its own choice first.
  const libraries = Object.fromEntries(
    [...forKoffi.libraries, ...forNode.libraries].map((path) => [
      `lib/${basename(path)}`,
      basename(path).startsWith("libnode.") ? relocated(path) : path,
    ]),
  );
  const command = commandFor(Object.keys(libraries));
  const files: BundleFiles = {
    "start.cjs": built("start.cjs"),
    "agent.cjs": built("agent.cjs"),
    "agent.cache": { script: built("agent.cjs") },
    "workload-cli.cjs": built("workload-cli.cjs"),
    barista: Buffer.from(workloadCliScript(command)),
    "koffi.node": koffi,
    "bin/tini": tini,
    "bin/node": relocated(process.execPath),
    // No option keeps the loader from reading the image's list of libraries to preload.
    "bin/loader": {
      source: forNode.loader,
      replace: { [LOADER_PRELOAD_LIST]: movedIntoBundle(LOADER_PRELOAD_LIST) },
    },
    ...libraries,
    ...Object.fromEntries(builtIns.map((path) => [basename(movedIntoBundle(path)), path])),
    "openssl.cnf": Buffer.alloc(0),
    [COMMAND_FILE]: Buffer.from(JSON.stringify(command)),
  };
  return Object.fromEntries(Object.entries(files).map(([path, file]) => [`guest/${path}`, file]));
}

/** The guest's half as a sandbox sees it, and the one file of it that the node reads. */
export function splitGuestFiles(guest: BundleFiles): { inside: BundleFiles; command: BundleFiles } {
  const entries = Object.entries(guest);
  return {
    inside: Object.fromEntries(entries.map(([path, file]) => [path.slice("guest/".length), file])),
    command: Object.fromEntries(entries.filter(([path]) => path === `guest/${COMMAND_FILE}`)),
  };
}

/** The command is stored in the bundle, because its flags suit that bundle's Node.js. */
export async function guestCommand(bundlePath: string): Promise<GuestCommand> {
  return JSON.parse(await readFile(join(bundlePath, "guest", COMMAND_FILE), "utf8"));
}

function built(name: string): string {
  return fileURLToPath(new URL(`../../dist/bundled/${name}`, import.meta.url));
}

/** Like the agent, it takes nothing from the image's own Node.js settings. */
function workloadCliScript(command: GuestCommand): string {
  const settings = Object.entries(command.env).map((pair) => pair.join("="));
  const words = [
    ...settings,
    "exec",
    ...nodeCommand(command),
    inBundle("workload-cli.cjs"),
    '"$@"',
  ];
  return `#!/bin/sh\nunset NODE_OPTIONS LD_AUDIT LD_PRELOAD\n${words.join(" ")}\n`;
}

function inBundle(path: string): string {
  return `${GUEST_BUNDLE_DIR}/${path}`;
}

function commandFor(libraries: string[]): GuestCommand {
  // A search path built into a file could lead into the image. The empty name is the program's.
  const noSearchPaths = ["--inhibit-rpath", ["", ...libraries.map(inBundle)].join(":")];
  return {
    argv: [
      ...[inBundle("bin/tini"), "--"],
      ...[inBundle("bin/loader"), "--inhibit-cache", "--library-path", inBundle("lib")],
      ...noSearchPaths,
      ...[inBundle("bin/node"), ...NODE_FLAGS],
      ...[inBundle("start.cjs"), `${GUEST_BOOT_DIR}/${BOOTSTRAP_FILE}`],
    ],
    env: { OPENSSL_CONF: inBundle("openssl.cnf"), TZ: "UTC", UV_USE_IO_URING: "0" },
  };
}

/**
 * Parts of Node.js that a distribution's build reads from fixed paths, and aborts without. The image
 * has none of them, or has another version's, so the copy is made to look in the bundle.
 */
function externalBuiltIns(): string[] {
  const defines: string[] = process.config.target_defaults.defines ?? [];
  return defines.flatMap((define) => /^NODE_SHARED_BUILTIN_\w+=(\/.+)/.exec(define)?.[1] ?? []);
}

/** A path of the same length inside the bundle, which can take this one's place in a program. */
function movedIntoBundle(path: string): string {
  const prefix = `${GUEST_BUNDLE_DIR}/_`;
  return prefix + path.slice(prefix.length).replaceAll("/", "_");
}

/** The addon is a dependency of koffi's, so it is resolved from there. */
function koffiAddon(): string {
  const fromKoffi = createRequire(createRequire(import.meta.url).resolve("koffi"));
  const entry = fromKoffi.resolve(`@koromix/koffi-linux-${process.arch}`);
  return join(dirname(entry), `linux_${process.arch}`, "koffi.node");
}
