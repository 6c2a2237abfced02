// Runs the agent from V8's code cache, so that a boot need not compile it. If V8 refuses the cache, it
// compiles the source as usual.

import { readFileSync } from "node:fs";
import { Script } from "node:vm";

const filename = `${__dirname}/agent.cjs`;
const cachedData = readFileSync(`${__dirname}/agent.cache`);
// With an encoding, Node.js would read the file 8 KiB at a time.
const source = readFileSync(filename).toString();
Object.assign(globalThis, { require });
new Script(source, { filename, cachedData }).runInThisContext();
