import type Database from "better-sqlite3";
import type { Logger } from "pino";
import { messageOf } from "../../src/core/errors.js";
import { Room } from "../../src/host/room.js";
import { Sandboxes } from "../../src/instances/sandboxes.js";
import { Journal } from "../../src/journal/journal.js";
import { idOf } from "../../src/journal/records.js";
import { directWriter, type Write } from "../../src/journal/writer.js";
import type { Subnet } from "../../src/network/subnet.js";
import { startBackground } from "../../src/node/background.js";
import { type NodeParts, wire } from "../../src/node/wiring.js";
import { simulatedChannel } from "./guest.js";
import { simulatedRuntime } from "./runtime.js";
import {
  simulatedCapsules,
  simulatedCompactor,
  simulatedImages,
  simulatedLogs,
  simulatedMadeImages,
  simulatedNetwork,
  simulatedReserve,
  simulatedSnapshots,
  simulatedVolumes,
} from "./stores.js";
import { MEMORY_MIB, type Witness } from "./witness.js";
import type { World } from "./world.js";

export interface NodeOptions {
  subnet: Subnet;
  eventRetentionMs: number;
}

export interface Node extends NodeParts {
  signal: AbortSignal;
  /** A node takes no requests until its policies have started. */
  isServing: boolean;
  /** How many calls of clients it has yet to answer. */
  openCalls: number;
}

/** Starts the real engine, journal and background work in the simulated world. */
export function startNode(
  world: World,
  witness: Witness,
  db: Database.Database,
  { subnet, eventRetentionMs }: NodeOptions,
): Node {
  const { clock, random } = world;
  const journal = openJournal(world, witness, db);
  const host = {
    arch: "amd64",
    cpuClass: world.cpuClass,
    cpuFeatures: "",
    cpus: 2,
    memMib: MEMORY_MIB,
    isShortOfMemory: () => world.outages.has("memory"),
  };
  const runtimes = [true, false].map((keepsMemory) =>
    simulatedRuntime(world, witness, keepsMemory),
  );
  // A channel is told only a token, which the imports of one capsule share.
  let asked = "";
  const sandboxes = new Sandboxes(runtimes, () => simulatedChannel(world, witness, asked));
  const channelTo = sandboxes.channelTo.bind(sandboxes);
  sandboxes.channelTo = (record) => {
    asked = idOf(record);
    return channelTo(record);
  };
  const foundations = {
    host,
    clock,
    log: watchfulLog(world),
    journal,
    images: simulatedImages(world, witness),
    madeImages: simulatedMadeImages(world),
    volumes: simulatedVolumes(world),
    capsules: simulatedCapsules(world, witness),
    snapshots: simulatedSnapshots(world, witness),
    compactor: simulatedCompactor(world),
    verifier: { owed: () => [], verify: async () => true },
    logs: simulatedLogs(world),
    sandboxes,
    network: simulatedNetwork(world, subnet),
    keyFile: { path: "the key", read: async () => "a key", make: async () => "a key" },
    uploads: { receive: async () => "/an/upload" },
    room: new Room(simulatedReserve(world)),
  };
  const parts = wire(foundations, { overcommit: 1, keepAutomaticSnapshots: 1 + random.below(2) });
  const node = { ...parts, signal: new AbortController().signal, isServing: false, openCalls: 0 };
  const options = { eventRetentionMs, compactAfterMs: 0 };
  void startBackground(parts, options, node.signal).then(() => (node.isServing = true));
  return node;
}

function openJournal(world: World, witness: Witness, db: Database.Database): Journal {
  const writer = directWriter(db);
  const commit = (writes: Write[]) => {
    // The direct writer has done its work by the time that it returns.
    writer.apply(writes).catch((error) => world.demand(false, `SQLite refused a write: ${error}`));
    witness.afterCommit();
  };
  const apply = (writes: Write[]) =>
    world.call("commit", () => commit(writes), { needs: ["journal"], isExact: true });
  const makeRoom = async () => world.random.chance(0.3);
  const emptyLog = async () => world.note("empty the log");
  const journal = new Journal(db, { ...writer, apply, emptyLog }, world.clock, makeRoom);

  let announced = journal.read.lastCursor();
  return journal.on("event", ({ cursor }) => {
    world.demand(cursor === ++announced, `Event ${cursor} is announced out of order.`);
    world.demand(cursor <= witness.lastCursor, `Event ${cursor} is announced and not stored.`);
  });
}

/** The node logs what it catches, and some of that can only be a bug. */
function watchfulLog(world: World): Logger {
  const write = ({ error, err }: { error?: string; err?: unknown }) => {
    const message = messageOf(error ?? err);
    const isBug = /Invariant broken|Cannot (read|destructure)|is not a function/.test(message);
    world.demand(!isBug, `The node logged: ${message}`);
  };
  return { info() {}, warn: write, error: write } as unknown as Logger;
}
