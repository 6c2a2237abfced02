// Compiles the package, then bundles the programs that run inside sandboxes into one file each.
import { execFileSync } from "node:child_process";
import { chmodSync } from "node:fs";
import { build } from "esbuild";

execFileSync("node_modules/.bin/tsc", { stdio: "inherit" });
chmodSync("dist/cli/main.js", 0o755);

await build({
  entryPoints: { agent: "src/guest/main.ts", "demo-agent": "src/demo/agent/main.ts" },
  outdir: "dist/bundled",
  outExtension: { ".js": ".cjs" },
  bundle: true,
  platform: "node",
  target: "node20",
  // The source text of the agent is part of every memory image.
  minify: true,
});
