// Chance alone seldom brings a history to some steps. So each history opens with a fixed way to one
// step of one verb, where the node dies, the world fails or the sandbox is killed. The seeds take the
// openings in turn.
import { allVerbs } from "../support/verbs.js";
import { type Request, request } from "./client.js";
import { killSandbox } from "./faults.js";
import { deleteCapsule, HOOKS, importCapsule, instanceIdOf } from "./requests.js";
import type { Simulation } from "./simulation.js";
import { DIGESTS } from "./stores.js";

interface Opening {
  kind: string;
  step: string;
  mishap: "crash" | "failure" | "kill";
  /** Each pause keeps its sandbox. */
  hasStandby?: boolean;
}

const WITH_STANDBY: Opening[] = [
  { kind: "pause", step: "release", mishap: "crash" },
  { kind: "resume", step: "restore", mishap: "crash" },
  { kind: "resume", step: "restore", mishap: "failure" },
  { kind: "resume", step: "restore", mishap: "kill" },
  { kind: "resume", step: "stage", mishap: "crash" },
  { kind: "destroy", step: "keep-paused-state", mishap: "crash" },
];

export const OPENINGS = [
  ...allVerbs.flatMap(({ kind, steps }): Opening[] => [
    ...steps.map(({ name: step }) => ({ kind, step, mishap: "crash" as const })),
    { kind, step: steps[0].name, mishap: "failure" },
  ]),
  ...WITH_STANDBY.map((opening) => ({ ...opening, hasStandby: true })),
];

const [instanceId, second, third] = [1, 2, 3].map(instanceIdOf);
const template = { oci: { image: "app", digest: DIGESTS[1] } };
const spec = { instanceId, template, resources: { memMib: 256n }, hooks: HOOKS };
const forkOfIt = { source: instanceId, targetInstanceId: second };

const create = request("create", { spec });
const run = request("run", { source: { case: "create", value: { spec } } });
const pull = request("pull", { image: "app" });
const pause = request("pause", { instanceId });
const standBy = request("pause", { instanceId, standbySeconds: 5 });
const stop = request("stop", { instanceId });
const snapshot = request("createSnapshot", { instanceId, name: "a" });
const createTemplate = request("createTemplate", { name: "t", source: instanceId });
const resume = request("resume", { target: { case: "instanceId", value: instanceId } });
const rollBack = request("resume", { target: { case: "snapshotId", value: "a" } });
const fork = request("fork", forkOfIt);
const resize = request("resize", { instanceId, resources: { memMib: 384n } });
const exportIt = request("exportCapsule", { source: instanceId });
const createVolume = request("createVolume", { name: "v" });

/** For a verb, or for one of its steps, the requests that lead there. The last one has the step. */
const WAYS: Record<string, (Request | ((simulation: Simulation) => Request))[]> = {
  pull: [pull],
  create: [create],
  // Its create fails, which leaves the image for the start to fetch.
  start: [create, request("start", { instanceId })],
  run: [run],
  "run fork": [run, request("run", { source: { case: "fork", value: forkOfIt } })],
  stop: [run, stop],
  pause: [run, pause],
  resume: [run, pause, resume],
  "resume stage": [run, snapshot, pause, rollBack],
  "resume roll-back": [run, snapshot, pause, rollBack],
  "resume cold-boot": [run, request("pause", { instanceId, keepMemory: false }), resume],
  checkpoint: [run, request("checkpoint", { instanceId })],
  create_snapshot: [run, snapshot],
  capture: [run, fork],
  fork: [run, fork],
  "fork cold-boot": [run, stop, fork],
  fork_many: [
    run,
    request("forkMany", {
      source: instanceId,
      count: 2,
      targets: [{ instanceId: second }, { instanceId: third }],
    }),
  ],
  delete_snapshot: [run, snapshot, request("deleteSnapshot", { snapshotId: "a" })],
  create_template: [run, createTemplate],
  delete_template: [run, createTemplate, request("deleteTemplate", { name: "t" })],
  build_template: [request("buildTemplate", { template: { name: "t" }, run: run.init })],
  resize: [run, resize],
  grow: [run, resize],
  commit: [run, request("commit", { source: instanceId, name: "made" })],
  push: [pull, request("push", { image: "app" })],
  export_capsule: [run, exportIt],
  import_capsule: [run, exportIt, (simulation) => importCapsule("", simulation)],
  delete_capsule: [run, exportIt, (simulation) => deleteCapsule("", simulation)],
  create_volume: [createVolume],
  delete_volume: [createVolume, request("deleteVolume", { name: "v" })],
  destroy: [run, pause, request("destroy", { instanceId, keepSnapshots: true })],
  remove_image: [pull, request("removeImage", { image: "app" })],
  collect_garbage: [run, pause, request("collectGarbage", {})],
};

export async function playOpening(simulation: Simulation, seed: number): Promise<void> {
  const { world, witness, client } = simulation;
  const { kind, step, mishap, hasStandby } = OPENINGS[seed % OPENINGS.length];
  const usual = WAYS[`${kind} ${step}`] ?? WAYS[kind];
  const way = usual?.map((sent) => (hasStandby && sent === pause ? standBy : sent));
  if (!way) throw new Error(`The verb ${kind} needs an entry in WAYS.`);
  const isQuiet = () => simulation.node.openCalls === 0 && witness.open.size === 0;

  await simulation.until("the node to start", () => simulation.node.isServing);
  world.broken = kind === "start" ? /^pull / : undefined;
  const made = (next: (typeof way)[number]) =>
    typeof next === "function" ? next(simulation) : next;
  for (const next of way.slice(0, -1)) {
    const sent = made(next);
    client.send(simulation.node, sent);
    await simulation.until(sent.text, isQuiet);
  }
  world.broken = undefined;

  let hasBegun = false;
  witness.onStep = (...begun) => {
    hasBegun ||= String(begun) === String([kind, step]);
  };
  client.send(simulation.node, made(way[way.length - 1]));
  await simulation.until(`the step ${step} of ${kind}`, () => hasBegun);

  if (mishap === "kill") {
    // By then the node has found its standby intact.
    await world.clock.advance(100, () => [...world.folders.values()].some((it) => it.isUsed));
    return killSandbox(simulation);
  }
  // Every other round is sure to hit the step. The rounds in between strike a little later.
  let timersLeft = Math.floor(seed / OPENINGS.length) % 2 ? world.random.below(12) : 0;
  await world.clock.advance(100, () => timersLeft-- === 0);
  if (mishap === "crash") return simulation.restart();
  world.broken = /^(?!commit)/;
  await simulation.until(`the ${kind} to fail`, isQuiet);
  world.broken = undefined;
}
