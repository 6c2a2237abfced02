import { afterAll, describe } from "vitest";
import { startEngine, type TestEngine } from "./docker.js";
import { nodeForFile } from "./fixtures.js";
import type { NodeSettings, TestNode } from "./node.js";

/** What each runtime claims. The conformance suite holds it to this, and chooses its cases by it. */
export const CAPABILITIES = {
  runsc: { memorySnapshot: true, liveCheckpoint: true, nodeNetwork: true, diskQuota: true },
  fake: { memorySnapshot: false, liveCheckpoint: false, nodeNetwork: false, diskQuota: false },
};

export type RuntimeName = keyof typeof CAPABILITIES;
export const RUNTIMES = Object.keys(CAPABILITIES) as RuntimeName[];

export interface Provided extends NodeSettings {
  runtimes: string[];
  /** The Docker engine, for a runtime that needs one. */
  engine?: TestEngine;
}

/**
 * The settings of a node that has this runtime alone. Call it at the top of a file or of a
 * `describe`, at whose end the substrate is closed. Any number of nodes may share the settings.
 */
export async function provide(name: RuntimeName): Promise<Provided> {
  if (name !== "fake") return { runtimes: [name] };
  const engine = await startEngine();
  afterAll(() => engine.close());
  return { runtimes: [name], env: engine.env, engine };
}

export interface Subject {
  runtime: RuntimeName;
  can: (typeof CAPABILITIES)[RuntimeName];
  /** A node for all of this runtime's tests in the file. */
  node: TestNode;
  settings: Provided;
}

/** Defines the same tests once for each runtime. */
export function onEachRuntime(define: (subject: Subject) => void | Promise<void>) {
  describe.each(RUNTIMES)("on %s", async (runtime) => {
    const settings = await provide(runtime);
    const node = await nodeForFile(settings);
    await define({ runtime, can: CAPABILITIES[runtime], node, settings });
  });
}
