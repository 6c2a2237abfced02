import { mkdtemp } from "node:fs/promises";
import { join } from "node:path";
import { remove } from "../../src/host/files.js";
import { IS_REAL_HYPEMAN } from "./extent.js";
import { startNode } from "./node.js";

/**
 * Runs once before the system tests. Copying and hashing Node.js, runsc and QEMU is half of a node's first
 * start, so one node does that here, and the others begin with links to its bundles. It also makes the
 * folder for seed-images.ts.
 */
export default async function seedBundles() {
  if (IS_REAL_HYPEMAN || process.env.SEED_BUNDLES) return undefined;
  const node = await startNode({ runtimes: ["runsc", "microvm"] });
  await node.kill();
  process.env.SEED_BUNDLES = join(node.dataDir, "bundles");
  process.env.SEED_IMAGES = await mkdtemp(join(node.dir, "images-"));
  return () => remove(node.dir);
}
