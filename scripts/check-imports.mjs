// Checks that the imports between the folders of src/ point only down the list of layers.
import { readdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";

/** From the top down. Folders that share a line do not import each other. */
const LAYERS = [
  ["cli"],
  ["acp", "demo", "mcp", "ssh"],
  ["setup"],
  ["sdk"],
  ["node"],
  ["e2b", "console"],
  ["web"],
  ["builds"],
  ["api", "client"],
  ["gateway"],
  ["fleet"],
  ["backups"],
  ["upkeep", "supervisor"],
  ["sleep"],
  ["instances"],
  ["capsules"],
  ["runtimes", "engine", "egress", "projects"],
  ["volumes", "bucket"],
  ["snapshots", "disks", "images", "network", "journal", "bundles", "channel", "logs"],
  ["host"],
  ["guest"],
  ["core"],
  ["gen"],
];

/** These run away from the node, in a user's program, a browser or a sandbox. */
const STANDS_ALONE = {
  sdk: ["client", "core", "gen"],
  client: ["core", "gen"],
  guest: ["core", "gen"],
  web: ["client", "core", "gen"],
};

const RELATIVE_IMPORT = /\b(?:from|import)\s*\(?\s*"(\.[^"]*)"/g;

const folderOf = (path) => path.split("/")[0];
const depthOf = (folder) => LAYERS.findIndex((layer) => layer.includes(folder));

function problemsIn(file) {
  const folder = folderOf(file);
  const depth = depthOf(folder);
  if (depth < 0) return [`src/${file}: add "${folder}" to the layers in scripts/check-imports.mjs`];
  const allowed = [folder, ...(STANDS_ALONE[folder] ?? LAYERS.slice(depth + 1).flat())];
  return [...readFileSync(join("src", file), "utf8").matchAll(RELATIVE_IMPORT)]
    .map(([, specifier]) => join(dirname(file), specifier))
    .filter((target) => !allowed.includes(folderOf(target)))
    .map((target) => `src/${file}: ${folder}/ may not import ${target}`);
}

const problems = readdirSync("src", { recursive: true })
  .filter((file) => /\.tsx?$/.test(file) && !file.endsWith(".test.ts"))
  .flatMap(problemsIn);
for (const problem of problems) console.error(problem);
process.exitCode = problems.length > 0 ? 1 : 0;
