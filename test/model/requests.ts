import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { InstanceState as State, TtlAction } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { type Request, request } from "./client.js";
import type { Simulation } from "./simulation.js";
import { DIGESTS } from "./stores.js";
import type { World } from "./world.js";

const MAX_LIVE_INSTANCES = 3;

type Maker = (instanceId: string, simulation: Simulation) => Request;

export const instanceIdOf = (serial: number) => String(serial).padStart(26, "0");

export function randomPolicy({ random, clock }: World) {
  const action = () => random.pick([0, TtlAction.PAUSE, TtlAction.STOP, TtlAction.DESTROY]);
  const deadlineMs = clock.now() + 100 + random.below(3000);
  return {
    ttlSeconds: random.pick([0n, 1n, 2n]),
    ttlAction: action(),
    deadline: random.chance(0.4) ? timestampFromMs(deadlineMs) : undefined,
    deadlineAction: action(),
  };
}

const create: Maker = (_, { world, witness }) => {
  const { random } = world;
  const hooks = { preSnapshotCmd: ["quiesce"], postRestoreCmd: ["go-on"] };
  return request("create", {
    // Until a create is stored, the next one races it for the id.
    spec: {
      instanceId: instanceIdOf(witness.states.size + 1),
      runtime: random.chance(0.12) ? "plain" : "",
      template: { oci: { image: "app", digest: random.pick(DIGESTS.slice(1)) } },
      resources: { memMib: random.pick([256n, 512n, 768n]) },
      process: { readyCmd: random.chance(0.2) ? ["ready"] : [] },
      hooks: random.chance(0.5) ? hooks : undefined,
    },
    policy: random.chance(0.2) ? randomPolicy(world) : undefined,
  });
};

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
  [State.RUNNING]: [pause, pause, pause, pause, checkpoint, checkpoint, createSnapshot, stop],
  [State.PAUSED]: [
    resume,
    resume,
    resume,
    rollBack,
    rollBack,
    rollBack,
    createSnapshot,
    deleteSnapshot,
  ],
  [State.STOPPED]: [start, rollBack],
  [State.FAILED]: [start, start, resume, resume, stop],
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

/** Mostly a request that makes sense now, and otherwise any request on any instance. */
export function randomRequest(simulation: Simulation): Request {
  const { random } = simulation.world;
  const { states } = simulation.witness;
  const live = liveInstances(simulation);
  if (live.length < MAX_LIVE_INSTANCES && random.chance(0.2 ** live.length)) {
    return create("", simulation);
  }
  const isWild = random.chance(0.15);
  const instanceId = random.pick(isWild ? [...states.keys()] : live) ?? instanceIdOf(1);
  const fitting = isWild ? [] : (FITTING[states.get(instanceId) ?? State.UNSPECIFIED] ?? []);
  return (random.pick(fitting) ?? random.pick(ANY))(instanceId, simulation);
}
