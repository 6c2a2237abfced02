import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { mkdtemp, writeFile } from "node:fs/promises";
import { createServer, type IncomingMessage, request, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { vi } from "vitest";
import { remove } from "../../src/host/files.js";
import { run } from "../../src/host/programs.js";

/** Sees a request before the registry does. It calls `forward`, answers, or leaves it waiting. */
export type Gate = (
  request: IncomingMessage,
  response: ServerResponse,
  forward: () => void,
) => void;

/** A gate that makes the registry private. */
export function admitOnly(userAndPassword: string): Gate {
  return ({ headers }, response, forward) =>
    headers.authorization === `Basic ${btoa(userAndPassword)}`
      ? forward()
      : response.writeHead(401, { "www-authenticate": 'Basic realm="test"' }).end();
}

export interface Registry {
  /** `127.0.0.1:PORT`, serving plain HTTP. */
  address: string;
  gate?: Gate;
  /** Copies an image to `NAME:TAG` with these flags of skopeo, and gives the registry's digest. */
  push(from: string, name: string, ...flags: string[]): Promise<{ image: string; digest: string }>;
  stop(): Promise<void>;
}

/** Starts a real registry, behind a proxy with which a test can watch, delay or refuse requests. */
export async function startRegistry(): Promise<Registry> {
  const dir = await mkdtemp(join(tmpdir(), "barista-registry-"));
  const socketPath = join(dir, "socket");
  const config = {
    version: "0.1",
    storage: { filesystem: { rootdirectory: join(dir, "data") } },
    http: { net: "unix", addr: socketPath },
  };
  await writeFile(join(dir, "config.yml"), JSON.stringify(config));
  const command = ["--pdeathsig=KILL", "docker-registry", "serve", join(dir, "config.yml")];
  const child = spawn("setpriv", command, { stdio: "ignore" });
  const exited = once(child, "exit");
  await vi.waitUntil(() => existsSync(socketPath), { timeout: 30_000 });

  const proxy = createServer((incoming, response) => {
    const forward = () => {
      const { method, url: path, headers } = incoming;
      const outgoing = request({ socketPath, method, path, headers }, (answer) => {
        answer.pipe(response.writeHead(answer.statusCode ?? 502, answer.headers));
      });
      incoming.pipe(outgoing.on("error", () => response.destroy()));
    };
    if (registry.gate) registry.gate(incoming, response, forward);
    else forward();
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  const address = `127.0.0.1:${(proxy.address() as AddressInfo).port}`;

  const registry: Registry = {
    address,
    async push(from, name, ...flags) {
      const image = `${address}/${name}`;
      const copy = ["copy", "--dest-tls-verify=false", ...flags, from, `docker://${image}`];
      await run("skopeo", ["--insecure-policy", ...copy]);
      const inspect = ["inspect", "--tls-verify=false", "--format={{.Digest}}"];
      return { image, digest: (await run("skopeo", [...inspect, `docker://${image}`])).trim() };
    },
    async stop() {
      proxy.close().closeAllConnections();
      child.kill("SIGKILL");
      await exited;
      await remove(dir);
    },
  };
  return registry;
}
