import { run } from "../host/programs.js";

/** V8 accepts a cache only under the flags that it was made with, so both flags are set back. */
const COMPILE = `
const { setFlagsFromString } = require("node:v8");
setFlagsFromString("--no-lazy");
const source = require("node:fs").readFileSync(process.argv[1], "utf8");
const script = new (require("node:vm").Script)(source, { filename: require("node:path").basename(process.argv[1]) });
setFlagsFromString("--lazy --random-seed=0");
process.stdout.write(script.createCachedData().toString("base64"));
`;

/** With a fixed seed, the same script always gives the same bytes, and so the same bundle. */
export const COMPILER_ARGS = ["--random-seed=1", "--eval", COMPILE];

/** The bytecode of every function in a script, for this Node.js when it runs with no V8 flags. */
export async function codeCacheOf(script: string): Promise<Buffer> {
  const env = { NODE_OPTIONS: "" };
  return Buffer.from(await run(process.execPath, [...COMPILER_ARGS, script], { env }), "base64");
}
