import { randomBytes } from "node:crypto";
import { join } from "node:path";
import { pollUntil } from "../host/processes.js";
import type { Barista, Operation } from "../sdk/index.js";
import type { Say } from "../setup/report.js";
import { ask } from "./acp-client.js";
import { agentOptions, makeAgentImage } from "./agent-image.js";
import { footprintOf } from "./footprint.js";
import { type Provider, QUESTION, startProvider, telling } from "./provider.js";
import { withTemporaryNode } from "./temporary-node.js";

/** A pause kills its sandbox, and does not wait for the processes to be gone. */
const END_TIMEOUT_MS = 60_000;

/** The story that `barista demo` tells. It throws if any claim in it turns out false. */
export async function conversation(say: Say, signal: AbortSignal): Promise<void> {
  say("Starting a temporary node, on a private network with no way to the internet.");
  await withTemporaryNode(async (barista, dir) => {
    say(`Making an image of this host's Node.js and an ACP agent, in ${dir}.`);
    const image = await makeAgentImage(join(dir, "image"));
    const provider = await startProvider();
    try {
      await converse(barista, image, provider, say, signal);
    } finally {
      provider.close();
    }
  });
  say("Cleaned up: the instance, the node and its folder are gone.");
}

async function converse(
  barista: Barista,
  image: string,
  provider: Provider,
  say: Say,
  signal: AbortSignal,
): Promise<void> {
  const warn = ({ kind, degraded }: Operation) =>
    degraded && say(`  ${kind} degraded: ${degraded}`);
  const look = async (instanceId: string) => {
    const { processes, memoryBytes } = await footprintOf(instanceId);
    say(
      `  On the host: ${processes} processes, ${Math.round(memoryBytes / 2 ** 20)} MiB of memory.`,
    );
    return processes;
  };

  say("Creating an instance. Its model provider is a stand-in outside the sandbox.");
  const instance = await barista.create(image, agentOptions(provider.port));
  signal.throwIfAborted();
  const sinceStart = stopwatch();
  warn(await instance.start());
  await instance.waitUntilReady({ signal });
  say(`\nStarted ${instance.id}, ready in ${sinceStart()}.`);

  const doorCode = randomBytes(4).toString("hex");
  say(`  You:   ${telling(doorCode)}`);
  const { sessionId, text } = await ask(instance, telling(doorCode));
  say(`  Agent: ${text}`);
  if ((await look(instance.id)) === 0) throw new Error("No process of the instance was found.");

  const sincePause = stopwatch();
  const pause = await instance.pause({ requireMemory: true });
  say(`\nPaused in ${sincePause()}, with its memory safely on disk.`);
  warn(pause);
  const hasNoProcess = async () => (await footprintOf(instance.id)).processes === 0;
  await pollUntil("the paused instance's processes to end", END_TIMEOUT_MS, hasNoProcess);
  await look(instance.id);

  const sinceResume = stopwatch();
  const resume = await instance.resume({ requireMemory: true });
  say(`\nResumed in ${sinceResume()}, with a hook that dials the provider again.`);
  warn(resume);
  say(`  You:   ${QUESTION}`);
  const answer = await ask(instance, QUESTION, sessionId);
  const untilAnswer = sinceResume();
  say(`  Agent: ${answer.text}`);
  if (!answer.text.includes(doorCode)) throw new Error("The agent has lost its memory.");
  await look(instance.id);
  say(`\nThe agent remembered, and answered ${untilAnswer} after the resume was asked for.`);
}

function stopwatch(): () => string {
  const startedMs = performance.now();
  return () => `${Math.round(performance.now() - startedMs)} ms`;
}
