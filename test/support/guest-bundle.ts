import { mkdtemp, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { remove } from "../../src/host/files.js";
import { run } from "../../src/host/programs.js";
import { CLI } from "./node.js";

/** A folder for `--guest-bundle` whose agent's source is changed. It lasts for the current test. */
export async function changedBundle(change: (agent: string) => string) {
  const dir = await mkdtemp("/var/tmp/barista-bundle-");
  onTestFinished(() => remove(dir));
  await run(process.execPath, [CLI, "bundle", dir]);
  const agent = join(dir, "guest/agent.cjs");
  await writeFile(agent, change(await readFile(agent, "utf8")));
  // V8 tells sources apart only by their length, and might run the old code.
  await writeFile(join(dir, "guest/agent.cache"), "no cache");
  return dir;
}

/** It differs from this build's, as an upgrade's would. Its agent writes `mark` to /tmp/bundle. */
export function markedBundle(mark: string) {
  const line = `require("node:fs").writeFileSync("/tmp/bundle", ${JSON.stringify(mark)});`;
  return changedBundle((agent) => `${agent}\n${line}\n`);
}
