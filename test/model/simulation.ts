import { Queries } from "../../src/journal/queries.js";
import { openDatabase } from "../../src/journal/schema.js";
import { Client } from "./client.js";
import { flush } from "./clock.js";
import { type Node, type NodeOptions, startNode } from "./node.js";
import { Witness } from "./witness.js";
import { World } from "./world.js";

/** One host with its journal, the node that now runs on it, and a client. */
export class Simulation {
  readonly db = openDatabase(":memory:");
  readonly read = new Queries(this.db);
  readonly world: World;
  readonly witness: Witness;
  readonly client: Client;
  node: Node;

  constructor(
    seed: number,
    reached: Map<string, number>,
    private readonly options: NodeOptions,
  ) {
    this.world = new World(seed, reached);
    this.witness = new Witness(this.world, this.read);
    this.client = new Client(this.world, this.read);
    this.node = startNode(this.world, this.witness, this.db, options);
  }

  /** Kills the node wherever it waits, lets something happen to the host, and starts another. */
  async restart(meanwhile = () => {}): Promise<void> {
    const { world, witness } = this;
    await flush();
    world.note("THE NODE DIES");
    for (const { operation } of this.read.openOperations()) {
      world.reach(`a crash in ${operation.kind}: ${operation.currentStep}`);
    }
    world.clock.dropTimers();
    world.waiters.clear();
    for (const use of witness.uses) use.toMs = Math.min(use.toMs, world.clock.now());
    meanwhile();
    this.node = startNode(world, witness, this.db, this.options);
  }

  /** Lets time pass until the condition holds. It is a violation if that takes too long. */
  async until(what: string, holds: () => boolean): Promise<void> {
    const { world } = this;
    await world.clock.advance(120_000, () => !!world.violation || holds());
    world.demand(holds(), `Two minutes have passed in waiting for ${what}.`);
  }
}
