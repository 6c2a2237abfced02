import { rmSync } from "node:fs";
import { join } from "node:path";
import { CHAIN_FILE, layersOf, readWholeChain } from "../../src/disks/chain.js";
import { OpenChain } from "../../src/disks/merge.js";
import type { TestNode } from "./node.js";

export const folderOf = (node: TestNode, id: string) => join(node.dataDir, "instances", id);

/** The names of the files that the instance's disk needs. The one that takes its writes comes last. */
export function diskFilesOf(node: TestNode, id: string): string[] {
  const layers = layersOf(readWholeChain(folderOf(node, id)));
  return layers.length > 1 ? [CHAIN_FILE, ...layers] : layers;
}

/** Makes an image of the disk of an instance that has no sandbox, for e2fsprogs to read. */
export async function imageOfDisk(node: TestNode, id: string): Promise<string> {
  const [folder, image] = [folderOf(node, id), join(node.dir, "flat.img")];
  const chain = readWholeChain(folder);
  rmSync(image, { force: true });
  await OpenChain.with(folder, chain, new AbortController().signal, (opened) =>
    opened.merge([0, layersOf(chain).length], image),
  );
  return image;
}
