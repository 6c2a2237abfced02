import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Readable, Writable } from "node:stream";
import { text } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { setTimeout } from "node:timers/promises";
import { required } from "../src/core/required.js";
import type * as Sdk from "../src/sdk/index.js";
import { busyboxImage } from "../test/support/images.js";
import { startNode, type TestNode } from "../test/support/node.js";
import { releases } from "../test/upgrade/releases.js";
import type { Rig } from "./rig.js";
import { BASELINE, markdownTable, OURS } from "./samples.js";

const BASELINE_VERSION = "0.1.0";
const THIS_BUILD = join(import.meta.dirname, "..");
const TIMED_MIB = 64;
const WARM_UP_MIB = 16;
/** The baseline takes about 10 s a round. */
const MAX_ROUNDS = 3;
const MEMORY_SIZES_MIB = [TIMED_MIB, 5 * TIMED_MIB];
const SAMPLE_GAP_MS = 100;
const NOISE = randomBytes(1 << 20);

/** One build's node, with an instance that is reached through that build's own SDK and CLI. */
interface Side {
  name: string;
  build: string;
  node: TestNode;
  box: Sdk.InstanceHandle;
}

/** Each gives the number of bytes that it moved. What comes out is the file that last went in. */
type Transfer = (side: Side, mib: number) => Promise<number>;

const THROUGH_SDK: Record<string, Transfer> = {
  Upload: ({ box }, mib) => box.files.writeFile("/file", Readable.from(noise(mib))),
  Download: ({ box }) => count(box.files.createReadStream("/file")),
  "Command output": async ({ box }) => count((await box.spawn(["dd", "if=/file", "bs=1M"])).stdout),
  async "Command input"({ box }, mib) {
    const command = await box.spawn("dd of=/dev/null bs=1M status=none");
    const [{ code }] = await Promise.all([command.wait(), pipeline(noise(mib), command.stdin)]);
    return code === 0 ? mib * NOISE.length : 0;
  },
};

/** These times include the CLI's start. */
const THROUGH_CLI: Record<string, Transfer> = {
  Upload: (side) => copy(side, join(side.node.dir, "in"), `${side.box.id}:/file`),
  Download: (side) => copy(side, `${side.box.id}:/file`, join(side.node.dir, "out")),
  "Command output": (side) => cli(side, ["exec", side.box.id, "dd", "if=/file", "bs=1M"], count),
};

/** The time of each kind of stream beside a release's, and the memory that this build takes for it. */
export async function measureStreams(rig: Rig): Promise<string> {
  const release = releases().find(({ version }) => version === BASELINE_VERSION);
  const { dir } = required(release, `release ${BASELINE_VERSION}`);
  const env = { BARISTA_RUNSC: rig.runsc.path };
  const theirNode = await startNode({ cli: join(dir, "dist/cli/main.js"), env });
  try {
    const ours = await openSide(OURS, THIS_BUILD, rig.node);
    await timeStreams(rig, [ours, await openSide(BASELINE, dir, theirNode)]);
    return await peakMemory(ours);
  } finally {
    await theirNode.close();
  }
}

async function openSide(name: string, build: string, node: TestNode): Promise<Side> {
  const { Barista }: typeof Sdk = await import(join(build, "dist/sdk/index.js"));
  const box = await new Barista({ node: node.socket }).run(await busyboxImage());
  const side = { name, build, node, box };
  await writeFile(join(node.dir, "in"), noise(TIMED_MIB));
  for (const transfer of Object.values(THROUGH_SDK)) await transfer(side, WARM_UP_MIB);
  return side;
}

async function timeStreams({ samples, rounds }: Rig, sides: Side[]): Promise<void> {
  for (let round = 0; round < Math.min(rounds, MAX_ROUNDS); round++) {
    for (const [client, transfers] of Object.entries({ SDK: THROUGH_SDK, CLI: THROUGH_CLI })) {
      for (const [kind, transfer] of Object.entries(transfers)) {
        const row = `${kind} of ${TIMED_MIB} MiB, ${client}, against ${BASELINE_VERSION}`;
        samples.aim(row, kind === "Command input" ? undefined : { times: 0.33 });
        for (const side of round % 2 ? sides.toReversed() : sides) {
          // Replacing a file would add the time to sync or free one.
          if (kind === "Upload") await side.box.files.remove("/file");
          await rm(join(side.node.dir, "out"), { force: true });
          const bytes = await samples.time(row, side.name, () => transfer(side, TIMED_MIB));
          if (bytes !== TIMED_MIB * NOISE.length) throw new Error(`${row} moved ${bytes} bytes.`);
        }
      }
    }
  }
}

/** The peak resident memory of the node and the guest agent, which should not grow with the size. */
async function peakMemory(side: Side): Promise<string> {
  const { box, node } = side;
  const agent = (await box.exec("echo $PPID")).stdout.trim();
  const rows = new Map(Object.keys(THROUGH_SDK).map((kind) => [kind, [kind]]));
  for (const mib of MEMORY_SIZES_MIB) {
    for (const [kind, transfer] of Object.entries(THROUGH_SDK)) {
      const over = transfer(side, mib).then(() => true);
      const peak = { node: 0, agent: 0 };
      while (!(await Promise.race([over, setTimeout(SAMPLE_GAP_MS, false)]))) {
        const ofAgent = await box.files.readFile(`/proc/${agent}/status`);
        const ofNode = readFileSync(`/proc/${node.process.pid}/status`);
        peak.agent = Math.max(peak.agent, residentMib(ofAgent));
        peak.node = Math.max(peak.node, residentMib(ofNode));
      }
      rows.get(kind)?.push(peak.node.toFixed(0), peak.agent.toFixed(0));
    }
  }
  const heads = MEMORY_SIZES_MIB.flatMap((mib) => [`Node, ${mib} MiB`, `Agent, ${mib} MiB`]);
  return markdownTable(["Peak memory, in MiB", ...heads], [...rows.values()]);
}

function residentMib(status: Buffer): number {
  return Number(/VmRSS:\s*(\d+)/.exec(String(status))?.[1]) / 1024;
}

function noise(mib: number): Buffer[] {
  return Array.from({ length: mib }, () => NOISE);
}

async function count(stream: Readable): Promise<number> {
  let bytes = 0;
  const counter = new Writable({
    write(chunk: Buffer, _encoding, done) {
      bytes += chunk.length;
      done();
    },
  });
  await pipeline(stream, counter);
  return bytes;
}

async function copy(side: Side, from: string, to: string): Promise<number> {
  return JSON.parse(await cli(side, ["--json", "cp", from, to], text)).bytes;
}

async function cli<T>({ build, node }: Side, args: string[], read: (out: Readable) => Promise<T>) {
  const argv = [join(build, "dist/cli/main.js"), "--node", node.socket, ...args];
  const child = spawn(process.execPath, argv, { stdio: ["ignore", "pipe", "pipe"] });
  const [result, errors, [code]] = await Promise.all([
    read(child.stdout),
    text(child.stderr),
    once(child, "exit"),
  ]);
  if (code !== 0) throw new Error(`"barista ${args.join(" ")}" failed: ${errors}`);
  return result;
}
