import { stat } from "node:fs/promises";
import { join } from "node:path";
import { namesIn, unlessMissing } from "../host/files.js";
import { isLayerName } from "./chain.js";

/** The layers that these instances share with anything, and how much a sum of their disks counts twice. */
export async function sharedLayers(instancesDir: string) {
  const inodes = new Set<bigint>();
  let repeatedBytes = 0n;
  for (const instanceId of await namesIn(instancesDir)) {
    const folder = join(instancesDir, instanceId);
    for (const name of (await namesIn(folder).catch(() => [])).filter(isLayerName)) {
      const found = await unlessMissing(stat(join(folder, name), { bigint: true }));
      if (!found || found.nlink === 1n) continue;
      if (inodes.has(found.ino)) repeatedBytes += found.blocks * 512n;
      inodes.add(found.ino);
    }
  }
  return { inodes, repeatedBytes };
}
