import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { request } from "node:http";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import type { Sandbox } from "e2b";
import { eventually, key } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";

/** A node that the SDK reaches by its variables. Its `base` has no bash and no `user`. */
export async function e2bNode({ hasBase = true, ...settings } = {}) {
  const node = await nodeForFile({ gateway: true, ...settings });
  const url = `http://${node.gateway}`;
  const apiKey = (await readFile(join(node.dataDir, "e2b-key"), "utf8")).trim();
  for (const name of Object.keys(process.env))
    if (name.startsWith("E2B_")) delete process.env[name];
  Object.assign(process.env, {
    E2B_API_URL: url,
    E2B_SANDBOX_URL: url,
    E2B_VOLUME_API_URL: url,
    E2B_API_KEY: apiKey,
  });

  const addTemplate = (name: string, image: string) =>
    node.done(node.api.pullImage({ image, name, ...key() }));
  if (hasBase) await addTemplate("base", await busyboxImage());

  /** Asks the gateway for a host, since not every machine resolves the names under localhost. */
  async function visit(host: string, headers = {}, path = "/") {
    const asking = request(url + path, { headers: { host, ...headers }, agent: false }).end();
    const [response] = await once(asking, "response");
    return { status: response.statusCode, body: await text(response) };
  }
  return { node, url, apiKey, addTemplate, visit };
}

/** What a shell line that must succeed prints. */
export async function sh(sandbox: Pick<Sandbox, "commands">, line: string, options = {}) {
  return (await sandbox.commands.run(line, options)).stdout.trim();
}

/** Serves "hello" on port 8000. */
export async function serveHello(sandbox: Sandbox) {
  await sh(sandbox, "mkdir /www && printf hello > /www/index.html && httpd -p 8000 -h /www");
}

export function untilState(sandbox: Sandbox, state: string) {
  return eventually(async () => (await sandbox.getInfo()).state === state);
}

/** The name and the message of the error with which a call fails. */
export function failure(call: Promise<unknown>): Promise<string> {
  return call.then(
    () => "It was accepted.",
    (error) => `${error.name}: ${error.message}`,
  );
}

export async function allPages<T>(pages: { hasNext: boolean; nextItems(): Promise<T[]> }) {
  const found: T[][] = [];
  while (pages.hasNext) found.push(await pages.nextItems());
  return found;
}
