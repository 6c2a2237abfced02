import { afterAll } from "vitest";
import { Barista, type InstanceHandle, type RunOptions } from "../../src/sdk/index.js";
import { nodeForFile } from "../support/fixtures.js";
import { curlImage } from "../support/images.js";
import type { NodeSettings } from "../support/node.js";
import { startInternet } from "./internet.js";

/** A node whose guests reach a test's own internet, and trust its authority as they would a public one. */
export async function nodeOnInternet({ args = [], ...settings }: NodeSettings = {}) {
  const internet = await startInternet();
  afterAll(internet.close);
  const { env, args: dns } = internet.nodeSettings;
  const node = await nodeForFile({ ...settings, env, args: [...dns, ...args] });
  const barista = new Barista({ node: node.socket });
  afterAll(() => barista.close());
  async function run(options: RunOptions = {}, image?: string) {
    const box = await barista.run(image ?? (await curlImage()), { memMib: 256, ...options });
    const trusting = "mkdir -p /etc/ssl/certs; cat >>/etc/ssl/certs/ca-certificates.crt";
    await box.exec(trusting, { input: internet.authority });
    return box;
  }
  return { internet, node, barista, run };
}

/** What curl prints, or its exit code as "curl 6". The arguments are for a shell. */
export async function curl(box: InstanceHandle, args: string): Promise<string> {
  const { exitCode, stdout } = await box.exec(`curl --silent --max-time 120 ${args}`);
  return exitCode === 0 ? stdout.trim() : `curl ${exitCode}`;
}

export const [NO_SUCH_NAME, TLS_REFUSED] = ["curl 6", "curl 35"];

/** A command that stays connected, with all that it has printed so far. */
export async function follow(box: InstanceHandle, line: string) {
  const command = await box.spawn(line);
  const followed = { printed: "", stdin: command.stdin, ended: command.wait() };
  followed.ended.catch(() => {});
  command.stdout.on("data", (piece) => (followed.printed += piece)).on("error", () => {});
  command.stderr.resume().on("error", () => {});
  return followed;
}
