import { writeFile } from "node:fs/promises";
import { cpus, release } from "node:os";
import { parseArgs } from "node:util";
import { messageOf } from "../src/core/errors.js";
import { findRunsc } from "../src/runtimes/runsc/binary.js";
import { measureAgentTurn } from "./agent-turn.js";
import { measureCheckpoints } from "./checkpoints.js";
import { measureClones } from "./clones.js";
import { measureConsole } from "./console.js";
import { measureCrowd } from "./crowd.js";
import { measureEcho } from "./echo.js";
import { measureEgress } from "./egress.js";
import { measureFleet } from "./fleet.js";
import { measureGateway } from "./gateway.js";
import { measureExec, measureIdleMemory } from "./idle.js";
import { measureMicrovm } from "./microvm.js";
import { type Line, plot } from "./plot.js";
import { measureRebuild } from "./rebuild.js";
import { onNewNode, type Part } from "./rig.js";
import { BASELINE, OURS, Samples } from "./samples.js";
import { measureSleepers } from "./sleepers.js";
import { measureStandby } from "./standby.js";
import { measureColdStart, measureTemplate } from "./start.js";
import { measureStreams } from "./streams.js";
import { measureWake, resumeRow } from "./wake.js";

const ON_GVISOR: Record<string, Part> = {
  wake: measureWake,
  standby: measureStandby,
  agent: measureAgentTurn,
  gateway: measureGateway,
  start: measureColdStart,
  template: measureTemplate,
  exec: measureExec,
  checkpoints: measureCheckpoints,
  clones: measureClones,
  memory: measureIdleMemory,
  echo: measureEcho,
  sleepers: measureSleepers,
  crowd: measureCrowd,
  streams: measureStreams,
  egress: measureEgress,
  rebuild: measureRebuild,
  fleet: measureFleet,
  console: measureConsole,
};
const PARTS = [...Object.keys(ON_GVISOR), "microvm"];

const { values } = parseArgs({
  options: {
    only: { type: "string", default: String(PARTS) },
    heaps: { type: "string", default: "16,256,1024" },
    rounds: { type: "string", default: "9" },
    runsc: { type: "string", multiple: true, default: [""] },
    plot: { type: "string" },
  },
});
const only = values.only.split(",");
if (only.some((name) => !PARTS.includes(name))) throw new Error(`--only takes some of: ${PARTS}.`);
const settings = { rounds: Number(values.rounds), heapsMib: values.heaps.split(",").map(Number) };

console.log(
  `Node.js ${process.version}, Linux ${release()}, ${cpus().length} x ${cpus()[0]?.model}`,
);
console.log(`${settings.rounds} rounds; median (p95), in ms unless a row says otherwise`);

const lines: Line[] = [];
const parts = Object.entries(ON_GVISOR).filter(([name]) => only.includes(name));
for (const path of parts.length > 0 ? values.runsc : []) {
  const runsc = await findRunsc(path);
  const samples = new Samples();
  const notes: (string | undefined)[] = [];
  for (const [name, part] of parts) {
    console.error(`Measuring ${name} on gVisor ${runsc.release}.`);
    // One part's failure does not cost the figures of the others.
    const fail = (error: unknown) => {
      process.exitCode = 1;
      return `**${name} failed:** ${messageOf(error)}`;
    };
    notes.push(await onNewNode(part, { ...settings, runsc, samples }).catch(fail));
  }
  console.log(
    ["", `gVisor ${runsc.version}`, samples.table(), ...notes.filter(Boolean)].join("\n\n"),
  );
  for (const side of [OURS, BASELINE]) {
    lines.push({
      group: `gVisor ${runsc.release}`,
      isBaseline: side === BASELINE,
      points: settings.heapsMib.map((mib) => [mib, samples.median(resumeRow(mib, "warm"), side)]),
    });
  }
}
if (only.includes("microvm")) console.log(`\n${await measureMicrovm(settings, lines)}`);
if (values.plot) await writeFile(values.plot, plot(lines));
