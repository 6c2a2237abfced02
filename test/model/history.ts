import { USES } from "./actions.js";
import { end } from "./ending.js";
import { FAULTS } from "./faults.js";
import { playOpening } from "./openings.js";
import { Simulation } from "./simulation.js";
import { tinySubnet } from "./stores.js";

const ACTIONS = 12;

export interface Outcome {
  /** The first invariant that was broken. */
  violation: string | undefined;
  /** All that happened until then. */
  trace: string[];
}

/** Runs the history that the seed decides, and counts the cases that it reaches. */
export async function runHistory(seed: number, reached: Map<string, number>): Promise<Outcome> {
  const simulation = new Simulation(seed, reached, {
    subnet: tinySubnet(),
    eventRetentionMs: 5000,
  });
  const { world } = simulation;
  // A real node would die of this.
  const onRejection = (error: unknown) => world.demand(false, `Nothing handles ${error}`);
  process.on("unhandledRejection", onRejection);
  try {
    await playOpening(simulation, seed);
    await act(simulation);
    if (!world.violation) await end(simulation);
  } catch (error) {
    world.demand(false, `The history ends with ${error instanceof Error ? error.stack : error}`);
  } finally {
    process.off("unhandledRejection", onRejection);
    simulation.db.close();
  }
  return { violation: world.violation, trace: world.trace };
}

async function act(simulation: Simulation): Promise<void> {
  const { world } = simulation;
  const { random } = world;
  // Each history has its own climate. A fault that is absent cannot excuse or mask what another does.
  const faults = FAULTS.filter(() => random.chance(0.6));
  const faultRate = random.pick([0, 0.01, 0.03, 0.1]);
  world.slowRate = random.pick([0, 0, 0.02]);

  for (let count = 0; count < ACTIONS && !world.violation; count++) {
    // Calls fail in spells, so that a history also gets far.
    world.faultRate = random.chance(0.6) ? faultRate : 0;
    await simulation.until(
      "the node to start",
      () => simulation.node.isServing || world.outages.size > 0,
    );
    if (simulation.node.isServing) await random.weighted(USES)(simulation);
    while (faults.length > 0 && random.chance(0.2)) {
      await passSomeTimers(simulation);
      await random.weighted(faults)(simulation);
    }
    await pass(simulation);
    if (world.outages.size > 0 && random.chance(0.6)) {
      world.note("THE OUTAGES END");
      world.outages.clear();
    }
  }
}

/** Stops at any point of the operations in progress. */
function passSomeTimers({ world }: Simulation): Promise<void> {
  let left = world.random.below(world.random.pick([12, 36]));
  return world.clock.advance(100, () => left-- === 0);
}

async function pass(simulation: Simulation): Promise<void> {
  const { world, witness, node } = simulation;
  if (world.random.chance(0.2)) return passSomeTimers(simulation);
  if (world.random.chance(0.1)) return world.clock.advance(world.random.below(3500));
  await world.clock.advance(1500, () => node.openCalls === 0 && witness.open.size === 0);
}
