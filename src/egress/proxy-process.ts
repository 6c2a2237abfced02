// Starts and finds egress proxies. Each has a socket in the node's folder, named after its process and its kind.
import { spawn } from "node:child_process";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { mkdir, readFile } from "node:fs/promises";
import { connect } from "node:net";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { toBinary } from "@bufbuild/protobuf";
import { type Client, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { SESSION_MEMORY_MB } from "../core/http2.js";
import { opened } from "../core/opened.js";
import {
  Proxy as ProxyService,
  type ProxySettings,
  ProxySettingsSchema,
} from "../gen/barista/egress/v1/egress_pb.js";
import { namesIn, remove } from "../host/files.js";
import { kill } from "../host/processes.js";

/** The build puts it beside the chunk that holds this module. */
const MAIN = fileURLToPath(new URL("./egress-proxy.js", import.meta.url));
const TIMEOUT_MS = 60_000;
const FOR_EVER_MS = 2 ** 31 - 1;

export interface ProxyProcess {
  /** Proxies of one kind have the same code and the same settings. */
  kind: string;
  client: Client<typeof ProxyService>;
  /** Whether its socket is still open. */
  isAlive(): boolean;
  kill(): void;
  leave(): void;
}

/** The program imports its parts by the hashes of their content, so its own content stands for all. */
export async function kindOf(settings: ProxySettings): Promise<string> {
  const hash = createHash("sha256").update(await readFile(MAIN));
  return hash.update(toBinary(ProxySettingsSchema, settings)).digest("hex").slice(0, 12);
}

export async function startProxy(folder: string, settings: ProxySettings, kind: string) {
  await mkdir(folder, { recursive: true, mode: 0o700 });
  const child = spawn(process.execPath, [MAIN], {
    cwd: "/",
    env: {},
    stdio: "pipe",
    detached: true,
  });
  await once(child, "spawn");
  const name = `${child.pid}.${kind}`;
  const socketPath = join(folder, name);
  let complaint = "";
  child.stderr.on("data", (text) => (complaint += text));
  child.stdin.on("error", () => {}).end(toBinary(ProxySettingsSchema, { ...settings, socketPath }));
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    await Promise.race([once(child.stdout, "data", { signal }), once(child, "close")]);
    return await connectTo(folder, name);
  } catch (cause) {
    child.kill("SIGKILL");
    throw new Error(`It did not start: ${complaint.trim().slice(-1000)}`, { cause });
  } finally {
    child.stdout.destroy();
    child.stderr.destroy();
    child.unref();
  }
}

/** Those that earlier nodes have left. It removes the sockets of those that have ended. */
export async function findProxies(folder: string): Promise<ProxyProcess[]> {
  const found: ProxyProcess[] = [];
  for (const name of await namesIn(folder)) {
    await connectTo(folder, name).then(
      (proxy) => found.push(proxy),
      () => remove(join(folder, name)),
    );
  }
  return found;
}

async function connectTo(folder: string, name: string): Promise<ProxyProcess> {
  const [pid, kind = ""] = name.split(".");
  const socket = await opened(
    connect(join(folder, name)),
    "connect",
    AbortSignal.timeout(TIMEOUT_MS),
  );
  const transport = createGrpcTransport({
    baseUrl: "http://proxy",
    nodeOptions: { createConnection: () => socket, maxSessionMemory: SESSION_MEMORY_MB },
    defaultTimeoutMs: TIMEOUT_MS,
    idleConnectionTimeoutMs: FOR_EVER_MS,
    acceptCompression: [],
  });
  socket.on("error", () => {});
  return {
    kind,
    client: createClient(ProxyService, transport),
    isAlive: () => !socket.destroyed,
    kill() {
      // Once the socket has closed, the id may be another process's.
      if (!socket.destroyed) kill(Number(pid));
      socket.destroy();
    },
    leave: () => void socket.destroy(),
  };
}
