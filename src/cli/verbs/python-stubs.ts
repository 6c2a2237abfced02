import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readdirSync } from "node:fs";
import { delimiter, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import type { Command } from "commander";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";

const PROTO_DIR = fileURLToPath(new URL("../../proto", import.meta.url));
const NODE_PROTOS = "barista/node/v1alpha1";
const OTHER_PROTOS = [
  "barista/types/v1alpha1/types.proto",
  "barista/guest/v1alpha1/workload.proto",
];
const TIMEOUT_MS = 60_000;

const HOW_TO_INSTALL =
  'Run "pip install grpcio-tools", or "sudo apt-get install protobuf-compiler-grpc libprotobuf-dev".';

export function addPythonStubsVerb(program: Command, context: Context): void {
  program
    .command("python-stubs")
    .description("write the API's gRPC stubs for Python, as the package DIR/barista")
    .argument("<dir>", "a folder on Python's path")
    .action((dir: string) => {
      if (!dir) throw new UsageError("Name a folder, such as . for this one.");
      writeStubs(resolve(dir));
      const path = resolve(dir, "barista");
      context.print({ path }, path);
    });
}

function writeStubs(out: string): void {
  const { command, help } = findCompiler();
  mkdirSync(out, { recursive: true });
  // The stubs of proto/grpc would be a package "grpc", and hide the real one.
  const protos = readdirSync(join(PROTO_DIR, NODE_PROTOS)).map((name) => `${NODE_PROTOS}/${name}`);
  const outputs = ["python", "grpc_python", ...(help.includes("--pyi_out") ? ["pyi"] : [])];
  const args = [
    `--proto_path=${PROTO_DIR}`,
    // Ubuntu 22.04's protoc needs this, and later ones ignore it.
    "--experimental_allow_proto3_optional",
    // protoc would split a path at a colon, so the folder is given as its working directory.
    ...outputs.map((kind) => `--${kind}_out=.`),
  ];
  const { status, stderr, error } = attempt([...command, ...args, ...protos, ...OTHER_PROTOS], out);
  if (status === 0) return;
  const lacksImports = /^google\/protobuf\/\S+: File not found/m.test(stderr);
  throw new Error(
    lacksImports
      ? `protoc lacks its own protos, such as google/protobuf/timestamp.proto. ${HOW_TO_INSTALL}`
      : `protoc failed: ${error?.message ?? stderr.trim()}`,
  );
}

/** Python's own compiler comes first, because its output fits the libraries that came with it. */
function findCompiler(): { command: string[]; help: string } {
  const candidates = [[onPath("python3"), "-m", "grpc_tools.protoc"]];
  const plugin = onPath("grpc_python_plugin");
  if (plugin) candidates.push([onPath("protoc"), `--plugin=protoc-gen-grpc_python=${plugin}`]);
  for (const command of candidates) {
    const { status, stdout } = command[0] ? attempt([...command, "--help"]) : {};
    if (status === 0 && stdout) return { command, help: stdout };
  }
  throw new Error(
    `Neither python3's grpc_tools nor protoc with grpc_python_plugin is installed. ${HOW_TO_INSTALL}`,
  );
}

/** The program's full path, or "" if there is none. */
function onPath(name: string): string {
  const paths = (process.env.PATH ?? "").split(delimiter).map((dir) => resolve(dir, name));
  return paths.find((path) => existsSync(path)) ?? "";
}

function attempt([program = "", ...args]: string[], cwd?: string) {
  return spawnSync(program, args, { cwd, encoding: "utf8", timeout: TIMEOUT_MS });
}
