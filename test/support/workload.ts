import { readFileSync } from "node:fs";
import { get } from "node:http";
import { json } from "node:stream/consumers";
import type { Driver } from "./driver.js";
import { nodeImage } from "./images.js";

export const SERVER_SOURCE = readFileSync(
  new URL("../workloads/server.cjs", import.meta.url),
  "utf8",
);

/** The `process` of a spec that runs workloads/server.cjs. */
export function serverProcess(env = {}) {
  return { startCmd: ["node", "-e", SERVER_SOURCE], readyCmd: ["test", "-e", "/tmp/ready"], env };
}

/** Calls one of the server's actions, on a connection of its own. */
export function ask(host: string, action: string) {
  return new Promise((resolve, reject) => {
    const options = {
      host,
      port: 8000,
      path: `/${action}`,
      agent: false,
      signal: AbortSignal.timeout(30_000),
    };
    get(options, (response) => resolve(json(response))).on("error", reject);
  });
}

export async function runServer(node: Driver, spec = {}, request = {}) {
  const id = await node.run(await nodeImage(), { process: serverProcess(), ...spec }, request);
  const address = (await node.get(id)).network?.address ?? "";
  return { id, address, ask: (action: string) => ask(address, action) };
}

/** A small generator of numbers from 0 to 1, so that a failure can be replayed from its seed. */
export function seeded(seed = Number(process.env.SEED ?? 1)) {
  let value = seed;
  return () => {
    value = (value * 48_271) % 2_147_483_647;
    return value / 2_147_483_647;
  };
}
