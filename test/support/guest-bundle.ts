import { appendFile, mkdtemp } from "node:fs/promises";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { remove } from "../../src/host/files.js";
import { run } from "../../src/host/programs.js";
import { CLI } from "./node.js";

/**
 * A folder for `--guest-bundle` that differs from this build's, as an upgrade's would. Its agent
 * writes `mark` to /tmp/bundle. It lasts for the current test.
 */
export async function markedBundle(mark: string) {
  const dir = await mkdtemp("/var/tmp/barista-bundle-");
  onTestFinished(() => remove(dir));
  await run(process.execPath, [CLI, "bundle", dir]);
  const line = `\nrequire("node:fs").writeFileSync("/tmp/bundle", ${JSON.stringify(mark)});\n`;
  await appendFile(join(dir, "guest/agent.cjs"), line);
  return dir;
}
