import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { InstanceState as State, TtlAction } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { type Request, request } from "./client.js";
import type { Simulation } from "./simulation.js";
import { DIGESTS } from "./stores.js";
import type { World } from "./world.js";

const MAX_LIVE_INSTANCES = 3;
const TEMPLATES = ["t", "u"] as const;

type Maker = (instanceId: string, simulation: Simulation) => Request;

export const instanceIdOf = (serial: number) => String(serial).padStart(26, "0");

export function randomPolicy({ random, clock }: World) {
  const action = () => random.pick([0, TtlAction.PAUSE, TtlAction.STOP, TtlAction.DESTROY]);
  const deadlineMs = clock.now() + 100 + random.below(3000);
  return {
    ttlSeconds: random.pick([0n, 1n, 2n]),
    ttlAction: action(),
    standbySeconds: random.pick([0, 3]),
    deadline: random.chance(0.4) ? timestampFromMs(deadlineMs) : undefined,
    deadlineAction: action(),
  };
}

export const HOOKS = { preSnapshotCmd: ["quiesce"], postRestoreCmd: ["go-on"] };

const randomNetwork = ({ random }: World) =>
  random.chance(0.5) ? { allowHostPorts: [1 + random.below(1000)] } : undefined;

function randomMounts({ world: { random }, read }: Simulation) {
  const value = random.pick(read.projects.volumes())?.name;
  const source = { case: "volume", value };
  return value ? [{ source, path: "/data", readOnly: random.chance(0.5) }] : [];
}

function newInstance(simulation: Simulation) {
  const { world, witness } = simulation;
  const { random } = world;
  return {
    // Until a create is stored, the next one races it for the id.
    spec: {
      instanceId: instanceIdOf(witness.states.size + 1),
      runtime: random.chance(0.12) ? "plain" : "",
      template: { oci: { image: "app", digest: random.pick(DIGESTS.slice(1)) } },
      resources: { memMib: random.pick([128n, 256n, 256n, 512n, 768n]) },
      process: { readyCmd: random.chance(0.2) ? ["ready"] : [] },
      hooks: random.chance(0.5) ? HOOKS : undefined,
      network: randomNetwork(world),
      mounts: randomMounts(simulation),
    },
    policy: random.chance(0.2) ? randomPolicy(world) : undefined,
  };
}

const create: Maker = (_, simulation) => request("create", newInstance(simulation));

const someSnapshot = (instanceId: string, { world, read }: Simulation) =>
  world.random.pick(read.snapshots(instanceId))?.snapshot.snapshotId;

const pull: Maker = (_, { world }) =>
  request("pull", { image: "app", ifMissing: world.random.chance(0.5) });
const removeImage: Maker = (_, { world }) =>
  request("removeImage", { image: world.random.pick(["app", ...world.images]) });
const collectGarbage: Maker = (_, { world }) =>
  request("collectGarbage", { all: world.random.chance(0.5) });
const start: Maker = (instanceId) => request("start", { instanceId });
const stop: Maker = (instanceId) => request("stop", { instanceId, graceSeconds: 1 });
const checkpoint: Maker = (instanceId) => request("checkpoint", { instanceId });

const pause: Maker = (instanceId, { world: { random } }) =>
  request("pause", {
    instanceId,
    keepMemory: random.chance(0.1) ? false : undefined,
    requireMemory: random.chance(0.2),
    standbySeconds: random.pick([undefined, undefined, 1, 5]),
  });

const resume: Maker = (value, { world }) =>
  request("resume", {
    target: { case: "instanceId", value },
    requireMemory: world.random.chance(0.25),
  });

const rollBack: Maker = (instanceId, simulation) => {
  const value = someSnapshot(instanceId, simulation);
  if (!value) return start(instanceId, simulation);
  const requireMemory = simulation.world.random.chance(0.25);
  return request("resume", { target: { case: "snapshotId", value }, requireMemory });
};

const createSnapshot: Maker = (instanceId, { world }) =>
  request("createSnapshot", { instanceId, name: world.random.pick(["", "a", "b"]) });

const deleteSnapshot: Maker = (instanceId, simulation) =>
  request("deleteSnapshot", { snapshotId: someSnapshot(instanceId, simulation) ?? "none" });

const destroy: Maker = (instanceId, { world }) =>
  request("destroy", { instanceId, keepSnapshots: world.random.chance(0.5) });

/** The instance, one of its snapshots, or a template. */
function someSource(instanceId: string, simulation: Simulation): string {
  const { world, read } = simulation;
  const template = world.random.pick(read.templates())?.name;
  return (
    world.random.pick([undefined, someSnapshot(instanceId, simulation), template]) ?? instanceId
  );
}

function newFork(instanceId: string, simulation: Simulation) {
  const { world, witness } = simulation;
  return {
    source: someSource(instanceId, simulation),
    targetInstanceId: instanceIdOf(witness.states.size + 1),
    requireMemory: world.random.chance(0.2),
    network: randomNetwork(world),
  };
}

const fork: Maker = (instanceId, simulation) => request("fork", newFork(instanceId, simulation));

const forkMany: Maker = (instanceId, simulation) => {
  const targets = [1, 2].map((n) => ({
    instanceId: instanceIdOf(simulation.witness.states.size + n),
  }));
  const shared = { ...newFork(instanceId, simulation), targetInstanceId: "" };
  return request("forkMany", { ...shared, count: targets.length, targets });
};

const runNew: Maker = (_, simulation) =>
  request("run", { source: { case: "create", value: newInstance(simulation) } });

const runFork: Maker = (instanceId, simulation) =>
  request("run", { source: { case: "fork", value: newFork(instanceId, simulation) } });

const createTemplate: Maker = (instanceId, simulation) => {
  const { random } = simulation.world;
  const source = someSource(instanceId, simulation);
  return request("createTemplate", {
    name: random.pick(TEMPLATES),
    source,
    replace: random.chance(0.7),
  });
};

const deleteTemplate: Maker = (_, { world, read }) =>
  request("deleteTemplate", { name: world.random.pick(read.templates())?.name ?? "none" });

const buildTemplate: Maker = (_, simulation) =>
  request("buildTemplate", {
    template: { name: simulation.world.random.pick(TEMPLATES), replace: true },
    run: runNew("", simulation).init,
  });

const resize: Maker = (instanceId, { world }) =>
  request("resize", { instanceId, resources: { memMib: world.random.pick([256n, 512n, 768n]) } });

const commit: Maker = (instanceId, simulation) =>
  request("commit", { source: someSource(instanceId, simulation), name: "made" });

const push: Maker = () => request("push", { image: "made" });
const createVolume: Maker = () => request("createVolume", { name: "v" });
const deleteVolume: Maker = () => request("deleteVolume", { name: "v" });

const someCapsule = ({ world, read }: Simulation) => world.random.pick(read.projects.capsules());

const exportCapsule: Maker = (instanceId, simulation) =>
  request("exportCapsule", {
    source: someSource(instanceId, simulation),
    withVolumes: simulation.world.random.chance(0.3),
  });

export const importCapsule: Maker = (_, simulation) =>
  request("importCapsule", {
    manifest: someCapsule(simulation)?.manifest,
    trust: simulation.world.random.chance(0.5),
  });

export const deleteCapsule: Maker = (_, simulation) =>
  request("deleteCapsule", { capsuleId: someCapsule(simulation)?.capsuleId });

/** What a team does around its instances. */
const KEEPING = [
  exportCapsule,
  exportCapsule,
  importCapsule,
  importCapsule,
  deleteCapsule,
  resize,
  resize,
  commit,
  push,
  createVolume,
  createVolume,
  deleteVolume,
] as const;

/** What is done with an instance that has something to copy, and with the copies. */
const COPYING = [
  fork,
  fork,
  forkMany,
  runFork,
  createTemplate,
  createTemplate,
  deleteTemplate,
  deleteSnapshot,
  destroy,
] as const;

const ANY = [
  pull,
  create,
  start,
  stop,
  pause,
  resume,
  rollBack,
  checkpoint,
  createSnapshot,
  deleteSnapshot,
  destroy,
] as const;

/** What is likely to be accepted in each state. A maker that is named twice is twice as likely. */
const FITTING: Partial<Record<State, readonly Maker[]>> = {
  [State.CREATED]: [start],
  [State.RUNNING]: [
    pause,
    pause,
    pause,
    pause,
    checkpoint,
    checkpoint,
    createSnapshot,
    stop,
    rollBack,
  ],
  [State.PAUSED]: [
    resume,
    resume,
    resume,
    rollBack,
    rollBack,
    rollBack,
    createSnapshot,
    deleteSnapshot,
    stop,
  ],
  [State.STOPPED]: [start, rollBack],
  [State.FAILED]: [start, start, resume, resume, stop, rollBack],
};

export function liveInstances({ witness }: Simulation): string[] {
  return [...witness.states].filter(([, state]) => state !== State.DESTROYED).map(([id]) => id);
}

/** Pulls, removals and a create, which race for the images when they are sent together. */
export function imageRequests(simulation: Simulation): Request[] {
  const { random } = simulation.world;
  const hasRoom = liveInstances(simulation).length < MAX_LIVE_INSTANCES;
  const makers = [pull, pull, removeImage, removeImage, collectGarbage, hasRoom ? create : pull];
  return makers.map(() => random.pick(makers)("", simulation));
}

/** Some requests are for any state, and some wait for their turn. A verb ignores what it lacks. */
export function randomRequest(simulation: Simulation): Request {
  const { random } = simulation.world;
  const { verb, init } = likelyRequest(simulation);
  const sent = request(verb, { ...init, fromAnyState: random.chance(0.5) });
  return { ...sent, queueMs: random.pick([0, 0, 5, 5000]) };
}

/** Mostly a request that makes sense now, and otherwise any request on any instance. */
function likelyRequest(simulation: Simulation): Request {
  const { random } = simulation.world;
  const { states } = simulation.witness;
  const live = liveInstances(simulation);
  if (live.length < MAX_LIVE_INSTANCES && random.chance(0.2 ** live.length)) {
    return random.pick([create, create, runNew, runNew, buildTemplate])("", simulation);
  }
  const isWild = random.chance(0.15);
  const instanceId = random.pick(isWild ? [...states.keys()] : live) ?? instanceIdOf(1);
  if (random.chance(0.17)) return random.pick(KEEPING)(instanceId, simulation);
  if (random.chance(0.25)) return random.pick(COPYING)(instanceId, simulation);
  const fitting = isWild ? [] : (FITTING[states.get(instanceId) ?? State.UNSPECIFIED] ?? []);
  return (random.pick(fitting) ?? random.pick(ANY))(instanceId, simulation);
}
