import { ALL_STATES } from "../../src/core/states.js";
import { InstanceState as State } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { type InstanceRecord, idOf } from "../../src/journal/records.js";
import { setPolicy, sweepNow } from "./actions.js";
import { type Request, request } from "./client.js";
import type { Simulation } from "./simulation.js";
import { snapshotIdsIn } from "./stores.js";

/** Stops the faults, and checks the invariants that hold once a node has come to rest. */
export async function end(simulation: Simulation): Promise<void> {
  const { world, read, client } = simulation;
  world.note("THE FAULTS STOP");
  world.faultRate = 0;
  world.slowRate = 0;
  world.outages.clear();
  await simulation.until("the node to answer", () => isAnswered(simulation));
  for (const record of read.instances(ALL_STATES)) {
    const { ttlSeconds, deadline } = record.instance.policy ?? {};
    if (ttlSeconds || deadline) setPolicy(simulation, idOf(record), {});
  }
  await rest(simulation);
  await sweepNow(simulation);
  await rest(simulation);
  checkJournalAgainstWorld(simulation);
  client.checkKeys();
  await checkRecoveryChangesNothing(simulation);
  await checkEveryInstanceCanRun(simulation);
}

const isAnswered = ({ node }: Simulation) => node.isServing && node.openCalls === 0;

async function rest(simulation: Simulation): Promise<void> {
  const { world, witness } = simulation;
  const isTrue = ([instanceId, state]: [string, State]) => {
    const sandbox = world.machines.get(instanceId)?.sandbox;
    return state !== State.RUNNING || (sandbox && sandbox.memory.exitCode === undefined);
  };
  const isQuiet = () =>
    isAnswered(simulation) &&
    witness.open.size === 0 &&
    simulation.node.standbys.ids().length === 0 &&
    [...witness.states].every(isTrue);
  // What the node had already decided to do shows within a few calls.
  do {
    await simulation.until("operations and standbys to end, and dead instances to stop", isQuiet);
    await world.clock.advance(50);
  } while (!isQuiet() && !world.violation);
}

function checkJournalAgainstWorld(simulation: Simulation): void {
  const { world, read, witness } = simulation;
  world.demand(read.openOperations().length === 0, "An operation is open, and never announced.");
  for (const record of read.instances(ALL_STATES)) checkInstance(simulation, record);
  for (const { snapshot } of read.scanManifests()) witness.checkFiles(snapshot);
  world.demand(read.unnamedSnapshotIds().length === 0, "A manifest outlives its last reference.");
  for (const { name } of read.projects.volumes())
    world.demand(world.volumes.has(name), `The volume ${name} has no files.`);
  for (const snapshotId of snapshotIdsIn(world)) {
    world.demand(read.findSnapshot(snapshotId), `The files of ${snapshotId} are orphaned.`);
  }
}

function checkInstance({ world, witness, read }: Simulation, record: InstanceRecord): void {
  const { state, failedOpId } = record.instance;
  const machine = world.machines.get(idOf(record));
  const demand = (holds: unknown, what: string) =>
    world.demand(holds, `${idOf(record)} is ${State[state]}, and ${what}.`);
  demand(state === witness.states.get(idOf(record)), "no event said so");
  const digest = record.instance.spec.template?.oci?.digest;
  demand(!machine || world.images.has(digest), "its image is gone");
  const { pauseSnapshotId } = record;
  demand(!pauseSnapshotId || read.findSnapshot(pauseSnapshotId), "its snapshot is not listed");
  switch (state) {
    case State.RUNNING:
      demand(machine?.sandbox?.isFrozen === false, "its sandbox is frozen");
      demand(!machine?.sandbox?.memory.isQuiesced, "its workload is left quiesced");
      demand(!pauseSnapshotId, "it has a pause's snapshot");
      break;
    case State.CREATED:
    case State.PAUSED:
    case State.STOPPED:
      demand(machine || witness.mayLackDisk(idOf(record)), "it has no disk");
      demand(!machine?.needsRelease, "its sandbox is orphaned");
      break;
    case State.DESTROYED:
      demand(!machine, "its disk is orphaned");
      demand(!record.bootstrap && !record.inheritedToken, "its secrets are kept");
      demand(!record.address, "it has an address");
      break;
    default:
      demand(state === State.FAILED && failedOpId, "no operation accounts for that");
  }
}

async function checkRecoveryChangesNothing(simulation: Simulation): Promise<void> {
  const { world, db, read } = simulation;
  // A node that starts is meant to resume what a drain has paused.
  const isDrained = () => read.instances([State.PAUSED]).some((it) => it.resumeAtStart);
  const recover = () => simulation.restart().then(() => rest(simulation));
  if (isDrained()) await recover();
  if (isDrained()) return;

  const everything = () =>
    JSON.stringify([
      db.prepare("SELECT id, state FROM instances").all(),
      db.prepare("SELECT id, hex(record) FROM operations").all(),
      db.prepare("SELECT id, instance_id, hex(record) FROM snapshots").all(),
      db.prepare("SELECT name, hex(record) FROM templates").all(),
      [...world.machines],
      [...world.folders],
    ]);
  const before = everything();
  await recover();
  world.demand(everything() === before, "Recovery has changed a node that was at rest.");
  world.reach("a recovery at rest");
}

/** No instance is stuck. This also brings to light memory that was lost without a word. */
async function checkEveryInstanceCanRun(simulation: Simulation): Promise<void> {
  const { world, witness, read, client } = simulation;
  const perform = (sent: Request) => {
    client.send(simulation.node, sent);
    return rest(simulation);
  };
  // A FAILED instance keeps its address, so those come first.
  const failed = read.instances([State.FAILED]).sort((a, b) => b.address.length - a.address.length);
  for (const record of [...failed, ...read.instances([State.PAUSED])]) {
    const instanceId = idOf(record);
    if (witness.condemned.has(instanceId)) {
      await perform(request("destroy", { instanceId }));
      const isGone = witness.states.get(instanceId) === State.DESTROYED;
      world.demand(isGone, `${instanceId} cannot be destroyed.`);
      continue;
    }
    const { memMib } = record.instance.resources;
    for (const other of read.instances([State.RUNNING])) {
      const hasAddress = read.instance(instanceId).address !== "";
      if (hasAddress && simulation.node.capacity.allocatable().memMib >= memMib) break;
      await perform(request("stop", { instanceId: idOf(other) }));
    }
    // A volume has one writer, who keeps it while paused.
    for (const other of record.instance.spec.mounts.length > 0 ? read.instances(ALL_STATES) : []) {
      if (other.instance.spec.mounts.length > 0 && idOf(other) !== instanceId)
        await perform(request("stop", { instanceId: idOf(other), fromAnyState: true }));
    }
    await perform(
      record.pauseSnapshotId || record.instance.state === State.PAUSED
        ? request("resume", { target: { case: "instanceId", value: instanceId } })
        : request("start", { instanceId }),
    );
    const { state, stopReason } = read.instance(instanceId).instance;
    const hasRun = state === State.RUNNING || stopReason?.exitCode !== undefined;
    world.demand(hasRun, `${instanceId} cannot be made to run.`);
    checkInstance(simulation, read.instance(instanceId));
  }
}
