import { afterAll, onTestFinished } from "vitest";
import { type NodeSettings, startNode } from "./node.js";

/** A node for all the tests of a file. */
export async function nodeForFile(settings: NodeSettings = {}) {
  const node = await startNode(settings);
  afterAll(() => node.close());
  return node;
}

/** A node for the current test alone. */
export async function nodeForTest(settings: NodeSettings = {}) {
  const node = await startNode(settings);
  onTestFinished(() => node.close(), 120_000);
  return node;
}
