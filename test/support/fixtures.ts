import { afterAll, beforeEach, onTestFailed, onTestFinished, type TestContext } from "vitest";
import { type NodeSettings, startNode, type TestNode } from "./node.js";

/** A node for all the tests of a file. */
export async function nodeForFile(settings: NodeSettings = {}) {
  const node = await startNode(settings);
  afterAll(() => node.close());
  beforeEach(({ onTestFailed }) => onTestFailed(reportLog(node)));
  return node;
}

/** A node for the current test alone. */
export async function nodeForTest(settings: NodeSettings = {}) {
  const node = await startNode(settings);
  onTestFinished(() => node.close(), 120_000);
  onTestFailed(reportLog(node));
  return node;
}

/** A race may not come again, so the report of a failure has the end of what the node logged meanwhile. */
function reportLog(node: TestNode) {
  const from = node.log.length;
  return ({ task }: TestContext) => {
    const message = node.log.slice(from).slice(-6000);
    task.result?.errors?.push({ name: "The node's log", message });
  };
}
