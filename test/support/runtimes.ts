import { afterAll, describe } from "vitest";
import { startEngine, type TestEngine } from "./docker.js";
import { IS_REAL_HYPEMAN } from "./extent.js";
import { nodeForFile } from "./fixtures.js";
import { type Daemon, daemonAt, startDaemon } from "./hypeman.js";
import { CAPABILITIES, type RuntimeName, runtimesThat } from "./matrix.js";
import type { NodeSettings, TestNode } from "./node.js";

export interface Provided extends NodeSettings {
  runtimes: string[];
  /** The Docker engine, for a runtime that needs one. */
  engine?: TestEngine;
  /** The hypeman server, likewise. */
  daemon?: Daemon;
}

/**
 * The settings of a node that has this runtime alone. Call it at the top of a file or of a
 * `describe`, at whose end the substrate is closed. Any number of nodes may share the settings.
 */
export async function provide(name: RuntimeName): Promise<Provided> {
  const runtimes = [name];
  if (name === "fake") {
    const engine = await startEngine();
    afterAll(() => engine.close());
    return { runtimes, env: engine.env, engine };
  }
  if (name !== "hypeman") return { runtimes };
  if (IS_REAL_HYPEMAN) {
    const { HYPEMAN_BASE_URL = "", HYPEMAN_API_KEY = "", HYPERVISOR: hypervisor } = process.env;
    return { runtimes, hypervisor, daemon: daemonAt(HYPEMAN_BASE_URL, HYPEMAN_API_KEY) };
  }
  const daemon = await startDaemon();
  afterAll(() => daemon.close());
  return { runtimes, env: daemon.env, daemon };
}

/** All that a Docker engine or a hypeman server holds for an instance. */
export async function heldElsewhere({ engine, daemon }: Provided, instanceId: string) {
  const tagged = (await daemon?.tagged("barista.instance_id", instanceId)) ?? {};
  return [
    ...(engine?.objects(`barista.instance=${instanceId}`) ?? []),
    ...Object.values(tagged).flat(),
  ];
}

export interface Subject {
  runtime: RuntimeName;
  can: (typeof CAPABILITIES)[RuntimeName];
  /** A node for all of this runtime's tests in the file. */
  node: TestNode;
  settings: Provided;
}

/** Defines the same tests once for each runtime. */
export function onEachRuntime(
  define: (subject: Subject) => void | Promise<void>,
  runtimes = runtimesThat(),
) {
  describe.each(runtimes)("on %s", async (runtime) => {
    const settings = await provide(runtime);
    const node = await nodeForFile(settings);
    await define({ runtime, can: CAPABILITIES[runtime], node, settings });
  });
}
