import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { Readable, Writable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { setTimeout } from "node:timers/promises";
import { Barista, type InstanceHandle } from "../src/sdk/index.js";
import { busyboxImage } from "../test/support/images.js";
import type { TestNode } from "../test/support/node.js";
import { markdownTable } from "./samples.js";

const SIZES_MIB = [100, 1024];
const SAMPLE_GAP_MS = 100;
const NOISE = randomBytes(1 << 20);

const noise = (mib: number) => Array.from({ length: mib }, () => NOISE);
const discard = () => new Writable({ write: (_chunk, _encoding, done) => done() });

const TRANSFERS: Record<string, (box: InstanceHandle, mib: number) => Promise<unknown>> = {
  "File in": (box, mib) => box.files.writeFile("/file", Readable.from(noise(mib))),
  "File out": (box) => pipeline(box.files.createReadStream("/file"), discard()),
  async "Exec in"(box, mib) {
    const command = await box.spawn(["dd", "of=/dev/null", "bs=1M"]);
    await Promise.all([pipeline(noise(mib), command.stdin), command.wait()]);
  },
  async "Exec out"(box) {
    const command = await box.spawn(["dd", "if=/file", "bs=1M"]);
    await Promise.all([pipeline(command.stdout, discard()), command.wait()]);
  },
};

/** The speed of each kind of stream, and the peak resident memory of the node and the guest agent. */
export async function measureStreams(node: TestNode): Promise<string> {
  const barista = new Barista({ node: node.socket });
  const box = await barista.run(await busyboxImage());
  const agent = (await box.exec("echo $PPID")).stdout.trim();
  const residentMib = (status: Buffer) => Number(/VmRSS:\s*(\d+)/.exec(String(status))?.[1]) / 1024;
  const rows: string[][] = [];

  for (const mib of SIZES_MIB) {
    for (const [name, transfer] of Object.entries(TRANSFERS)) {
      const started = performance.now();
      let seconds = 0;
      const moving = transfer(box, mib).finally(
        () => (seconds = (performance.now() - started) / 1000),
      );
      const peak = { node: 0, agent: 0 };
      while (!seconds) {
        peak.node = Math.max(
          peak.node,
          residentMib(readFileSync(`/proc/${node.process.pid}/status`)),
        );
        peak.agent = Math.max(
          peak.agent,
          residentMib(await box.files.readFile(`/proc/${agent}/status`)),
        );
        await setTimeout(SAMPLE_GAP_MS);
      }
      await moving;
      rows.push([
        `${name}, ${mib} MiB`,
        ...[mib / seconds, peak.node, peak.agent].map((it) => it.toFixed(0)),
      ]);
    }
  }
  await box.destroy();
  barista.close();
  const kindOf = ([name = ""]: string[]) =>
    Object.keys(TRANSFERS).findIndex((it) => name.startsWith(it));
  rows.sort((a, b) => kindOf(a) - kindOf(b));
  return markdownTable(["Stream", "MiB/s", "Node's peak, MiB", "Agent's peak, MiB"], rows);
}
