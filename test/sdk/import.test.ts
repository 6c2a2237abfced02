import { fileURLToPath } from "node:url";
import { expect, test } from "vitest";
import { run } from "../../src/host/programs.js";

const CHECKOUT = new URL("../..", import.meta.url);
const HOOK = `import { writeSync } from "node:fs";
  export function load(url, context, next) {
    writeSync(1, url + "\\n");
    return next(url, context);
  }`;

test("importing barista/sdk from the built package loads nothing of the server", async () => {
  const program = `import { register } from "node:module";
    register(${JSON.stringify(`data:text/javascript,${encodeURIComponent(HOOK)}`)});
    await import("barista/sdk");`;
  const args = ["--input-type=module", "--eval", program];
  const loaded = await run(process.execPath, args, { cwd: fileURLToPath(CHECKOUT) });
  const origins = loaded
    .split("\n")
    .filter((url) => url.startsWith("file:"))
    .map((url) => /.*\/node_modules\/((?:@[^/]+\/)?[^/]+)|\/(dist\/[^/]+)/.exec(url))
    .map((match) => match?.[1] ?? match?.[2]);
  expect([...new Set(origins)].sort()).toEqual([
    "@bufbuild/protobuf",
    "@connectrpc/connect",
    "@connectrpc/connect-node",
    "@exodus/bytes",
    "dist/client",
    "dist/core",
    "dist/gen",
    "dist/sdk",
    "ulid",
  ]);
});
