import { join } from "node:path";
import { remove } from "../../src/host/files.js";
import { startNode } from "./node.js";

/**
 * Runs once before the system tests. Copying and hashing Node.js and runsc is half of a node's first
 * start, so one node does that here, and the others begin with links to its bundles.
 */
export default async function seedBundles() {
  const node = await startNode();
  await node.kill();
  process.env.SEED_BUNDLES = join(node.dataDir, "bundles");
  return () => remove(node.dir);
}
