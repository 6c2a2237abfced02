// Compiles the package, then bundles the command line and the programs that run inside sandboxes.
import { execFileSync } from "node:child_process";
import { chmodSync, rmSync } from "node:fs";
import esbuild from "esbuild";
import { writeNotices } from "./notices.mjs";
import { parsedDescriptors } from "./parsed-descriptors.mjs";

rmSync("dist", { recursive: true, force: true });
execFileSync("node_modules/.bin/tsc", { stdio: "inherit" });

const bundledFiles = [];
async function build(options) {
  const { metafile } = await esbuild.build({ ...options, metafile: true });
  bundledFiles.push(...Object.keys(metafile.inputs));
}

const common = { bundle: true, platform: "node", target: "node20", plugins: [parsedDescriptors] };

// Loading hundreds of modules would be most of the time that a verb takes. Each verb loads only the
// chunks that it needs, and the threads lie beside the chunks that start them.
await build({
  ...common,
  entryPoints: {
    "cli/main": "src/cli/main.ts",
    "chunks/writer-thread": "src/journal/writer-thread.ts",
    "chunks/page-thread": "src/snapshots/pages/page-thread.ts",
    "chunks/state-thread": "src/runtimes/runsc/state-thread.ts",
    "chunks/mount-thread": "src/host/mount-thread.ts",
    "chunks/network-helper": "src/network/helper/main.ts",
    "chunks/egress-proxy": "src/egress/proxy/main.ts",
    "chunks/disk-server": "src/disks/disk-server.ts",
    // The crash tests reach the running node's steps through this one.
    "chunks/engine": "src/engine/engine.ts",
  },
  outdir: "dist",
  format: "esm",
  splitting: true,
  chunkNames: "chunks/[name]-[hash]",
  external: ["koffi", "ssh2"],
  // Some dependencies are CommonJS.
  banner: {
    js: 'const require = process.getBuiltinModule("module").createRequire(import.meta.url);',
  },
});
chmodSync("dist/cli/main.js", 0o755);

await build({
  ...common,
  entryPoints: ["src/core/docker-syntax.ts"],
  outdir: "dist/core",
  format: "esm",
});

await build({
  ...common,
  entryPoints: {
    start: "src/guest/start.ts",
    agent: "src/guest/main.ts",
    "workload-cli": "src/guest/workload-cli.ts",
    "sftp-server": "src/guest/sftp/main.ts",
    "demo-agent": "src/demo/agent/main.ts",
  },
  outdir: "dist/bundled",
  outExtension: { ".js": ".cjs" },
  // V8 caches the code of a plain script, whose top-level names would otherwise be global.
  format: "iife",
  // Such a script has no `import()`.
  supported: { "dynamic-import": false },
  // The source text of the agent is part of every memory image.
  minify: true,
});

await build({
  entryPoints: ["main.tsx", "styles.css", "index.html", "icon.svg"].map(
    (name) => `src/web/${name}`,
  ),
  outdir: "dist/web",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2023",
  loader: { ".html": "copy", ".svg": "copy" },
});

writeNotices(bundledFiles, "dist/THIRD-PARTY-NOTICES");
