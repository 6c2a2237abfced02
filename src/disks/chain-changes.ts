// The changes to an instance's chain. Each needs the folder's lock, and takes effect in one rename,
// before which all that the new chain names is durable. A crash leaves at most some stray files.
import { link, open, rename, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { allEnded } from "../core/all-ended.js";
import { BaristaError } from "../core/errors.js";
import { newId } from "../core/ids.js";
import { required } from "../core/required.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { namesIn, remove, syncPath } from "../host/files.js";
import {
  CHAIN_FILE,
  type Chain,
  chainText,
  fileBytes,
  hasMap,
  isLayerName,
  layersOf,
  PLAIN_FILE,
  readWholeChain,
  UNSYNCED_MARK,
} from "./chain.js";
import { StoredLayer } from "./stored-layer.js";

/** Merging keeps a chain far shorter than this, unless it fails. */
export const MAX_LAYERS = 256;
const DRAFT = "disk.draft";

const newLayerName = () => `disk-${newId()}.layer`;
/** A layer's name is never used for another content. */
const sealedName = (name: string) => (name === PLAIN_FILE ? `disk-${newId()}.img` : name);

/** Seals what the disk holds now, and gives it to the empty folder `to`, which the caller syncs. */
export async function sealInto(folder: string, to: string): Promise<void> {
  const { sizeBytes, sealed } = await sealTop(folder);
  await allEnded([
    ...sealed.map((name) => link(join(folder, name), join(to, name))),
    writeFile(join(to, CHAIN_FILE), chainText({ sizeBytes, sealed }), { mode: 0o600 }),
  ]);
}

/** Makes the durable disk in `from` the folder's own, under a new top. None of its files is changed. */
export async function adopt(folder: string, from: string): Promise<void> {
  const source = readWholeChain(from);
  const sealed: string[] = [];
  for (const name of layersOf(source)) {
    const ownName = sealedName(name);
    sealed.push(ownName);
    // The present chain may have this layer too, and must never be without it.
    await remove(join(folder, DRAFT));
    await link(join(from, name), join(folder, DRAFT));
    await rename(join(folder, DRAFT), join(folder, ownName));
  }
  await commitWithNewTop(folder, source.sizeBytes, sealed);
}

/**
 * Puts a durable file in the place of the sealed layers from `first` up to but not including `end`.
 * It may lack what the higher layers of `planned` hide, so nothing is done unless those are still there.
 */
export async function replaceLayers(
  folder: string,
  planned: Chain,
  [first, end]: [number, number],
  mergedPath: string,
): Promise<void> {
  const chain = readWholeChain(folder);
  if (!layersOf(planned).every((name, n) => name === layersOf(chain)[n])) return;
  const name = newLayerName();
  await syncPath(join(folder, required(planned.top, "an instance's top layer")));
  await rename(mergedPath, join(folder, name));
  await commit(folder, { ...chain, sealed: chain.sealed.toSpliced(first, end - first, name) });
}

/** Makes a durable file that holds every block the folder's whole disk, under a new top. */
export async function replaceAll(folder: string, path: string, sizeBytes: number): Promise<void> {
  const name = sealedName(PLAIN_FILE);
  await rename(path, join(folder, name));
  await commitWithNewTop(folder, sizeBytes, [name]);
}

/** What a change that was cut short has left. */
export async function straysIn(folder: string, chain: Chain): Promise<string[]> {
  const isOurs = (name: string) =>
    isLayerName(name) || [PLAIN_FILE, DRAFT, UNSYNCED_MARK].includes(name);
  return (await namesIn(folder)).filter((name) => isOurs(name) && !layersOf(chain).includes(name));
}

/** Makes the present chain durable, and then removes what it does not name. A damaged disk loses nothing. */
export async function settle(folder: string): Promise<void> {
  const strays = await straysIn(folder, readWholeChain(folder));
  if (strays.length === 0) return;
  await syncPath(folder);
  await allEnded(strays.map((name) => remove(join(folder, name))));
}

async function sealTop(folder: string): Promise<Chain> {
  const chain = readWholeChain(folder);
  const top = required(chain.top, "an instance's top layer");
  // So any number of snapshots of a paused instance add no layer.
  if (hasMap(top) && (await StoredLayer.isEmpty(join(folder, top), chain.sizeBytes))) {
    // If the last seal was cut short, a power cut could make a snapshot's layer the top again.
    await settle(folder);
    return chain;
  }
  if (chain.sealed.length >= MAX_LAYERS) {
    const message = `The disk has ${MAX_LAYERS} layers that have not been merged. Run "barista gc", which merges them or says why it cannot.`;
    throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
  }
  const name = sealedName(top);
  await syncPath(join(folder, top));
  if (name !== top) await link(join(folder, top), join(folder, name));
  return commitWithNewTop(folder, chain.sizeBytes, [...chain.sealed, name]);
}

async function commitWithNewTop(folder: string, sizeBytes: number, sealed: string[]) {
  const chain = { sizeBytes, sealed, top: newLayerName() };
  const top = await open(join(folder, chain.top), "wx", 0o600);
  try {
    await top.truncate(fileBytes(chain.top, sizeBytes));
    await commit(folder, chain, chain.top);
  } finally {
    await top.close();
  }
  return chain;
}

async function commit(folder: string, chain: Chain, ...unsynced: string[]): Promise<void> {
  const draft = join(folder, DRAFT);
  // A draft that was left may be a link to a sealed layer.
  await remove(draft);
  await writeFile(draft, chainText(chain), { mode: 0o600, flag: "wx" });
  await writeFile(join(folder, UNSYNCED_MARK), "");
  await allEnded([DRAFT, ...unsynced, "."].map((name) => syncPath(join(folder, name))));
  await rename(draft, join(folder, CHAIN_FILE));
  await settle(folder);
}
