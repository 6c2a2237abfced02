import { cpus, release } from "node:os";
import { parseArgs } from "node:util";
import { startNode, type TestNode } from "../test/support/node.js";
import { measureMicrovm } from "./microvm.js";
import { measureRunsc } from "./runsc.js";
import { measureStreams } from "./streams.js";

const { values } = parseArgs({
  options: {
    only: { type: "string", default: "runsc,streams,microvm" },
    heaps: { type: "string", default: "16,256" },
    rounds: { type: "string", default: "9" },
  },
});
const rounds = Number(values.rounds);

const PARTS: Record<string, () => Promise<string>> = {
  runsc: () => withNode((node) => measureRunsc(node, values.heaps.split(",").map(Number), rounds)),
  streams: () => withNode(measureStreams),
  microvm: () => measureMicrovm(rounds),
};

console.log(`Node.js ${process.version}, Linux ${release()}`);
console.log(`${cpus().length} x ${cpus()[0]?.model}; ${rounds} rounds; median (p95) in ms`);
for (const name of values.only.split(",")) {
  const measure = PARTS[name];
  if (!measure) throw new Error(`--only takes some of: ${Object.keys(PARTS)}.`);
  console.log(`\n${await measure()}`);
}

async function withNode(measure: (node: TestNode) => Promise<string>): Promise<string> {
  const node = await startNode();
  return measure(node).finally(() => node.close());
}
