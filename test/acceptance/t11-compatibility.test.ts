import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import {
  ErrorReason,
  InstanceState,
  WakeKind,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { findRunsc } from "../../src/runtimes/runsc/binary.js";
import { needsGuards } from "../../src/runtimes/runsc/legacy/guards.js";
import { Random } from "../model/random.js";
import { AGENT_COMMAND, agentInstance, workThroughTasks } from "../support/coding-session.js";
import { key } from "../support/driver.js";
import { IS_FULL } from "../support/extent.js";
import { nodeForFile } from "../support/fixtures.js";
import { TASKS } from "../workloads/coding-agent/model.js";

const SEED = Number(process.env.SEED ?? 1);
const PAUSES = Number(process.env.PAUSES ?? 0);
const PAUSES_IN_A_LONG_SESSION = 250;
const TITLES = Object.values(TASKS).flatMap((calls) => calls.map(({ title }) => title));

const node = await nodeForFile();
const isOld = needsGuards((await findRunsc()).release);

/** One session, from the agent's start to its exit, on a single `spawn`. */
async function runAgent(instance, watcher) {
  const agent = await instance.spawn(AGENT_COMMAND);
  const stderr = text(agent.stderr);
  const calls = await workThroughTasks(agent, watcher).catch(async (cause) => {
    agent.stdin.end();
    await agent.wait();
    throw new Error(`The session broke off. The agent said: ${await stderr}`, { cause });
  });
  return { calls, code: (await agent.wait()).code, stderr: await stderr };
}

/** Pauses and resumes. It gives false for the one refusal that docs/reference/gvisor.md allows. */
async function cycle(instanceId, standbySeconds, whilePaused) {
  const request = { instanceId, standbySeconds, requireMemory: true, ...key() };
  const { error } = await node.settle(node.api.pauseInstance(request));
  if (error && isOld) {
    expect(error.message).toMatch(/A process holds ".+", which was deleted.*barista setup/);
    expect(error.reason).toBe(ErrorReason.CAPABILITY_MISSING);
    expect((await node.get(instanceId)).state).toBe(InstanceState.RUNNING);
    return false;
  }
  expect(error).toBeUndefined();
  whilePaused();
  const wakeKind = standbySeconds ? WakeKind.STANDBY : WakeKind.DISK;
  const woken = await node.resume(instanceId, { requireMemory: true });
  expect(woken).toMatchObject({ degraded: "", wakeKind });
  return true;
}

const tookMs = {};
let undisturbed: Awaited<ReturnType<typeof runAgent>>;

test("T11: an ACP agent installs, builds, commits and serves on Debian", async () => {
  const instance = await agentInstance(node);
  let started = 0;
  undisturbed = await runAgent(instance, {
    beforeCall: () => (started = performance.now()),
    afterCall: (title) => (tookMs[title] = performance.now() - started),
  });
  await instance.destroy();

  const { calls, ...ending } = undisturbed;
  expect(calls.filter(({ status }) => status !== "completed")).toEqual([]);
  expect(calls.map(({ title }) => title)).toEqual(TITLES);
  expect(ending).toEqual({ code: 0, stderr: "" });

  // What the C program computes, worked out apart from it.
  let sum = 0n;
  for (let part = 0n; part < 4n; part++) {
    let x = part + 1n;
    for (let i = 0; i < 200_000; i++) {
      x = BigInt.asUintN(64, x * 6364136223846793005n + 2n * part + 1n);
    }
    sum = BigInt.asUintN(64, sum + x);
  }
  const says = (word) => `hello ${word} ${sum.toString(16)}\n`;
  const replies = (first, word) =>
    Array.from({ length: 4 }, (_, n) => `${first + n} ${says(word)}`).join("");
  expect(Object.fromEntries(calls.map(({ title, output }) => [title, output]))).toMatchObject({
    "apt-get install": "greeter install ok installed\ngreeting install ok installed\ngreeter\n",
    "pip install": "INSTALLED\n",
    make: expect.stringContaining(says("world")),
    query: replies(1, "world"),
    edit: `5 ${says("again").toUpperCase()}`,
    "query again": replies(6, "again"),
    "stop and commit": expect.stringMatching(/^([0-9a-f]{40} .+\n){5}$/),
    "su and sudo": "app\napp\n",
    strace: `${says("again").repeat(2)}2\n`,
    history: "write_files write_files http_get http_get history",
  });
});

/** A long run spreads its pauses over the calls by their length. */
function mostPausesIn(title) {
  if (!PAUSES) return IS_FULL ? 2 : 1;
  const totalMs = TITLES.reduce((sum, each) => sum + tookMs[each], 0);
  return Math.ceil((PAUSES_IN_A_LONG_SESSION * tookMs[title]) / totalMs);
}

async function runDisturbed(random: Random, count) {
  const instance = await agentInstance(node);
  const finished = new Set();

  // The moments are fractions of the call's undisturbed time, so they fall within the work on a
  // machine of any speed.
  async function disturb(title) {
    const most = mostPausesIn(title);
    const plans = Array.from({ length: most }, () => ({
      fraction: random.below(1200) / 1000 / Math.max(2, most),
      standbySeconds: random.below(2) * 60,
    }));
    for (const { fraction, standbySeconds } of plans) {
      await setTimeout(fraction * tookMs[title]);
      const whilePaused = () => finished.has(title) || count.duringACall++;
      if (await cycle(instance.id, standbySeconds, whilePaused)) count.pauses++;
      if (finished.has(title)) return;
    }
  }

  let disturbing = Promise.resolve();
  const session = await new Promise((resolve, reject) => {
    runAgent(instance, {
      async beforeCall(title) {
        await disturbing;
        disturbing = disturb(title);
        // After a failed resume, the session would wait for ever.
        disturbing.catch(reject);
      },
      afterCall: (title) => finished.add(title),
    }).then(resolve, reject);
  });
  await disturbing;
  await instance.destroy();
  return session;
}

test(`T11: paused at random moments, it gets the same results (SEED=${SEED})`, {
  timeout: 300_000 + 5000 * PAUSES,
}, async () => {
  expect(undisturbed, "the results of the test above").toBeDefined();
  const random = new Random(SEED);
  const count = { pauses: 0, duringACall: 0 };
  do {
    expect(await runDisturbed(random, count)).toEqual(undisturbed);
    if (PAUSES) console.log(`${count.pauses} pauses, ${count.duringACall} of them during a call`);
  } while (count.pauses < PAUSES);

  expect(count.pauses).toBeGreaterThanOrEqual(TITLES.length - 3);
  // A short call is over before the sandbox is frozen.
  expect(count.duringACall).toBeGreaterThanOrEqual(3);
});
