import { create } from "@bufbuild/protobuf";
import { BaristaError } from "../../src/core/errors.js";
import {
  InstanceState,
  UpdateInstanceRequestSchema,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { drain } from "../../src/sleep/drain.js";
import { scrub } from "../../src/upkeep/scrub.js";
import { sweep } from "../../src/upkeep/sweep.js";
import { request, track } from "./client.js";
import { imageRequests, liveInstances, randomPolicy, randomRequest } from "./requests.js";
import type { Simulation } from "./simulation.js";

/** One thing that happens in a history. It does not wait for what it sets off. */
export type Action = (simulation: Simulation) => void | Promise<void>;

function submit(simulation: Simulation): void {
  const { client, node, world } = simulation;
  const key = `key-${client.keys.size}`;
  const sent = randomRequest(simulation);
  client.send(node, sent, key);
  if (world.random.chance(0.05)) client.send(node, sent, key);
  if (world.random.chance(0.1)) client.send(node, randomRequest(simulation));
}

async function raceForImages(simulation: Simulation): Promise<void> {
  const { client, node, world } = simulation;
  for (const sent of imageRequests(simulation)) {
    await world.clock.advance(world.random.below(6));
    client.send(node, sent);
  }
}

function replay(simulation: Simulation): void {
  const { client, node, world } = simulation;
  const [key, known] = world.random.pick([...client.keys].slice(-4)) ?? [];
  if (!known) return;
  client.send(node, world.random.chance(0.7) ? known.first : randomRequest(simulation), key);
}

/** Sets an instance's TTL, deadline and standby. An empty policy lifts them. */
export function setPolicy({ node, world }: Simulation, instanceId: string, policy: object): void {
  const paths = ["ttl_seconds", "ttl_action", "deadline", "deadline_action", "standby_seconds"];
  const update = create(UpdateInstanceRequestSchema, { instanceId, policy, updateMask: { paths } });
  world.note(`UPDATE ${instanceId}`);
  const check = (error: unknown) =>
    world.demand(error instanceof BaristaError, `An update is refused with ${error}`);
  track(node, node.settings.update(update).catch(check));
}

function update(simulation: Simulation): void {
  const { world } = simulation;
  const instanceId = world.random.pick(liveInstances(simulation));
  if (instanceId) setPolicy(simulation, instanceId, randomPolicy(world));
}

/** A command runs in each running instance, with its client attached for a while. */
function use({ node, world, witness }: Simulation): void {
  for (const [instanceId, state] of witness.states) {
    if (state !== InstanceState.RUNNING) continue;
    const call = new AbortController();
    const fromMs = world.clock.now();
    const durationMs = world.random.below(1500);
    world.note(`USE ${instanceId} for ${durationMs} ms`);
    witness.uses.push({ instanceId, fromMs, toMs: fromMs + durationMs });
    node.uses.hold(instanceId, call.signal);
    void world.clock.sleep(durationMs).then(() => call.abort("ended"));
  }
}

/** Several clients ask for the same at the same moment, and wait for their turns. */
function crowd(simulation: Simulation): void {
  const { client, node } = simulation;
  const { verb, init } = randomRequest(simulation);
  const sent = { ...request(verb, { ...init, fromAnyState: true }), queueMs: 5000 };
  for (let count = 0; count < 3; count++) client.send(node, sent);
}

/** Runs one of the node's duties now, so that it meets the operations in progress. */
const duty =
  (name: string, work: (simulation: Simulation) => Promise<unknown>): Action =>
  (simulation) => {
    const { world, node } = simulation;
    world.note(name);
    const check = (error: unknown) =>
      world.demand(error instanceof BaristaError, `${name} fails with ${error}`);
    track(node, work(simulation).catch(check));
  };

export const sweepNow = duty("SWEEP", ({ node }) => sweep(node));

const readStopped = duty("RESCUE", async ({ node, world, witness }) => {
  const stopped = [...witness.states].filter(([, state]) => state === InstanceState.STOPPED);
  const [instanceId] = world.random.pick(stopped) ?? [];
  if (!instanceId) return;
  const call = new AbortController();
  const channel = await node.rescues.channelTo(instanceId, call.signal).catch(() => undefined);
  if (channel) world.reach("a stopped instance's files are read");
  call.abort();
  await node.engine.idle(instanceId);
});

/** What clients and operators do, with weights. */
export const USES: [number, Action][] = [
  [62, submit],
  [12, crowd],
  [6, replay],
  [4, readStopped],
  [5, raceForImages],
  [4, update],
  [3, use],
  [4, sweepNow],
  [2, duty("DRAIN", ({ node }) => drain(node))],
  [1, duty("SCRUB", ({ node }) => scrub(node, node.signal, new Set()))],
];
