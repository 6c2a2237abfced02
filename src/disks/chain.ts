// Which files of a folder make up its disk. docs/internals/disks.md describes the format.
import { readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { mapBytes } from "./block-map.js";

const FORMAT = 1;
/** A folder without a chain has its whole disk in this file. */
export const PLAIN_FILE = "disk.img";
export const CHAIN_FILE = "disk.json";
/** While this is there, a power cut may bring the previous chain back. */
export const UNSYNCED_MARK = "disk.unsynced";

/** An `.img` holds every block, and a `.layer` those that its map lists. */
const LAYER_NAME = /^disk-[0-9A-Z]{26}\.(img|layer)$/;

export interface Chain {
  sizeBytes: number;
  /** The layers that never change, the lowest first. Folders share them by hard link. */
  sealed: string[];
  /** The layer that takes an instance's writes. A snapshot has none. */
  top?: string;
}

export const isLayerName = (name: string) => LAYER_NAME.test(name);
export const hasMap = (name: string) => name.endsWith(".layer");

/** The lowest comes first. */
export function layersOf({ sealed, top }: Chain): string[] {
  return top ? [...sealed, top] : sealed;
}

export function fileBytes(name: string, sizeBytes: number): number {
  return sizeBytes + (hasMap(name) ? mapBytes(sizeBytes) : 0);
}

export function chainText(chain: Chain): string {
  return `${JSON.stringify({ format: FORMAT, ...chain }, undefined, 2)}\n`;
}

/** A plain disk is a chain of one layer, its top. A folder with no disk has no chain. */
export function readChain(folder: string): Chain | undefined {
  const path = join(folder, CHAIN_FILE);
  // A first chain is in place before the plain file goes, so in this order one of them is always found.
  const plain = statSync(join(folder, PLAIN_FILE), { throwIfNoEntry: false });
  if (statSync(path, { throwIfNoEntry: false })) return parse(readFileSync(path, "utf8"), path);
  return plain && { sizeBytes: plain.size, sealed: [], top: PLAIN_FILE };
}

/** Reads the chain, and throws unless each of its layers is there at its full length. */
export function readWholeChain(folder: string): Chain {
  const chain = readChain(folder);
  if (!chain) throw new DiskDamage(`${join(folder, PLAIN_FILE)}, is missing, as is ${CHAIN_FILE}`);
  for (const name of layersOf(chain)) {
    const path = join(folder, name);
    const size = statSync(path, { throwIfNoEntry: false })?.size;
    const expected = fileBytes(name, chain.sizeBytes);
    if (size === undefined) throw new DiskDamage(`${path}, is missing`);
    if (size !== expected) throw new DiskDamage(`${path}, has ${size} of ${expected} bytes`);
  }
  return chain;
}

export class DiskDamage extends Error {
  /** The fault is a path, a comma, and what is wrong with that file. */
  constructor(fault: string) {
    super(`A file of the disk, ${fault}.`);
  }
}

/** It is checked by hand, since a library for that would add to the memory of every disk's server. */
function parse(text: string, path: string): Chain {
  let found: Chain & { format: unknown };
  try {
    found = { ...JSON.parse(text) };
  } catch {
    throw new DiskDamage(`${path}, cannot be read`);
  }
  const { format, sizeBytes, sealed, top } = found;
  if (format !== FORMAT) throw new DiskDamage(`${path}, has the unknown format ${format}`);
  const layers = Array.isArray(sealed) && sealed.length > 0 ? layersOf(found) : [""];
  const isValid =
    Number.isSafeInteger(sizeBytes) &&
    layers.every((name, n) => isLayerName(name) && (n === 0 || hasMap(name))) &&
    new Set(layers).size === layers.length;
  if (!isValid) throw new DiskDamage(`${path}, is not a list of layers`);
  return { sizeBytes, sealed, top };
}
