// What the gateway adds: to a wake, beside an explicit resume, and to a request, beside a direct one.
import { Agent } from "node:http";
import { runWeb, siteAt } from "../test/gateway/web.js";
import { serverProcess } from "../test/support/workload.js";
import type { Rig } from "./rig.js";
import { BASELINE, OURS } from "./samples.js";
import { fetchMemory, ThroughNode } from "./subject.js";

const WAKE_TARGET = { times: 1.15 };
const REQUESTS_A_ROUND = 100;
const STREAM_MIB = 32;

type Site = ReturnType<typeof siteAt>;

export async function measureGateway(rig: Rig): Promise<undefined> {
  await measureWakes(rig, 16);
  await measureWakes(rig, 16, serverProcess().readyCmd);
  await measureRunning(rig);
}

async function measureWakes(rig: Rig, heapMib: number, readyCmd: string[] = []) {
  const { node, image, samples } = rig;
  const subject = await ThroughNode.create(node, image, heapMib, {}, readyCmd);
  const secret = await subject.start();

  const name = `Request to a paused instance, ${heapMib} MiB`;
  const row = samples.aim(readyCmd.length ? `${name}, with a ready command` : name, WAKE_TARGET);
  const ways: [string, () => Promise<string>][] = [
    [OURS, () => subject.resume()],
    [BASELINE, () => subject.resumeByApi()],
  ];
  // The first round warms what a long-lived node has warm already.
  for (let round = -1; round < rig.rounds; round++) {
    for (const [side, wake] of round % 2 ? ways : ways.toReversed()) {
      await subject.settle();
      await subject.pause();
      await subject.settle();
      await fetchMemory(2 * heapMib + 256);
      const found = await (round < 0 ? wake() : samples.time(row, side, wake));
      if (found !== secret) throw new Error(`${side} lost its memory.`);
    }
  }
  await subject.close();
}

async function measureRunning({ node, samples, rounds }: Rig) {
  const { id, web, inner } = await runWeb(node);
  const direct = siteAt(`${(await node.get(id)).network?.address}:8000`, "direct");
  const agent = new Agent({ keepAlive: true });
  const body = "x".repeat(STREAM_MIB << 20);
  const loads: [string, number, (site: Site) => Promise<unknown>][] = [
    ["Request on an open connection", REQUESTS_A_ROUND, (site) => site.json("/who", { agent })],
    ["Request on a new connection", REQUESTS_A_ROUND, (site) => site.json("/who")],
    [
      `${STREAM_MIB} MiB up and then down`,
      1,
      (site) => site.fetch("/echo-whole", { method: "PUT", body }),
    ],
  ];
  for (const [name, count, load] of loads) {
    for (let round = -1; round < rounds; round++) {
      for (const [row, side, site] of [
        [name, OURS, web],
        [name, BASELINE, direct],
        [`${name}, to the guest's loopback`, OURS, inner],
      ] as const) {
        for (let n = 0; n < count; n++) {
          await (round < 0 ? load(site) : samples.time(row, side, () => load(site)));
        }
      }
    }
  }
  agent.destroy();
}
