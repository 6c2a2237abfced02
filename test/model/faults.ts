import type { Action } from "./actions.js";
import type { Simulation } from "./simulation.js";

const pauseOf = ({ world, read }: Simulation, instanceId: string) =>
  world.folders.get(`${read.instance(instanceId).pauseSnapshotId}/memory`);

/** Ends a sandbox. That may cost the memory, unless the journal lists an image of it. */
function endSandbox(simulation: Simulation, instanceId: string, cause: string): void {
  const machine = simulation.world.machines.get(instanceId);
  if (!machine?.sandbox && !machine?.prepared) return;
  const listed = pauseOf(simulation, instanceId);
  const isSafe = listed && (!listed.isUsed || machine.isInStandby);
  if (!isSafe) machine.lossCause ??= cause;
  machine.sandbox = undefined;
  machine.prepared = undefined;
}

export function killSandbox(simulation: Simulation): void {
  const { world } = simulation;
  const [instanceId] = world.random.pick([...world.machines].filter(([, it]) => it.sandbox)) ?? [];
  if (!instanceId) return;
  world.note(`KILL ${instanceId}`);
  endSandbox(simulation, instanceId, "a killed sandbox");
  world.wake();
}

function exitWorkload({ world }: Simulation): void {
  const [instanceId, { sandbox } = {}] = world.random.pick([...world.machines]) ?? [];
  if (!sandbox || sandbox.isFrozen) return;
  world.note(`EXIT ${instanceId}`);
  sandbox.memory.exitCode ??= world.random.below(2);
  world.wake();
}

function damageImage({ world }: Simulation): void {
  const [path, { image } = {}] =
    world.random.pick([...world.folders].filter(([, it]) => it.image)) ?? [];
  if (!image) return;
  image.damage ??= world.random.pick(["plain", "subtle"]);
  world.note(`DAMAGE ${path}, ${image.damage}`);
}

function beginOutage({ world }: Simulation): void {
  const outage = world.random.pick(["substrate", "disk", "journal", "memory"] as const);
  world.note(`OUTAGE of the ${outage}`);
  world.outages.add(outage);
}

function crash(simulation: Simulation): Promise<void> {
  const { world } = simulation;
  return simulation.restart(() => {
    if (world.random.chance(0.3)) world.bundleRef = `bundle-${world.next()}`;
  });
}

function cutPower(simulation: Simulation): Promise<void> {
  const { world } = simulation;
  return simulation.restart(() => {
    world.note("POWER CUT");
    for (const [instanceId, machine] of world.machines) {
      endSandbox(simulation, instanceId, "a power cut");
      if (!machine.isSynced) machine.diskContent = world.next();
      machine.isSynced = true;
      // The proof that a standby has not run is gone, so a mark that was made for its wake stands.
      if (machine.isInStandby && pauseOf(simulation, instanceId)?.isUsed)
        machine.lossCause ??= "a power cut";
      machine.isInStandby = false;
    }
    for (const [path, folder] of world.removedFolders) {
      if (!world.folders.has(path) && world.random.chance(0.3)) world.folders.set(path, folder);
    }
    world.removedFolders.clear();
    for (const [path, { isSealed }] of world.folders) {
      if (!isSealed) world.folders.set(path, { isSealed });
    }
    if (world.random.chance(0.2)) world.cpuClass = `cpu-${world.random.below(2)}`;
  });
}

/** The faults that strike at one moment, with weights. The world makes calls fail by itself. */
export const FAULTS: [number, Action][] = [
  [10, crash],
  [5, cutPower],
  [4, killSandbox],
  [3, exitWorkload],
  [4, damageImage],
  [4, beginOutage],
];
