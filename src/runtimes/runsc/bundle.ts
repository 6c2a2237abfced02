import { readFile } from "node:fs/promises";
import { join } from "node:path";
import type { BundleFiles, BundleStore } from "../../bundles/index.js";
import type { RunscBinary } from "./binary.js";

const TRAITS_FILE = "runsc/traits.json";

/** What a bundle says about the runsc in it. */
export type Traits = Pick<RunscBinary, "release" | "backgroundRestore" | "keepsConnections"> & {
  /** The version of the container's configuration: see config.ts. Bundles of version 1 do not state it. */
  config?: 2 | 3;
};

/** Stores the guest agent together with this runsc, and returns the bundle's ref. */
export async function addBundle(
  bundles: BundleStore,
  guest: BundleFiles,
  binary: RunscBinary,
): Promise<string> {
  const { files, release, backgroundRestore, keepsConnections } = binary;
  const traits: Traits = { release, backgroundRestore, keepsConnections, config: 3 };
  return bundles.add({
    ...guest,
    ...Object.fromEntries(Object.entries(files).map(([name, path]) => [`runsc/${name}`, path])),
    [TRAITS_FILE]: Buffer.from(JSON.stringify(traits)),
  });
}

/** A bundle never changes, and a node has few. */
const known = new Map<string, Traits>();

export async function traitsOf(bundles: BundleStore, bundleRef: string): Promise<Traits> {
  const path = join(bundles.path(bundleRef), TRAITS_FILE);
  const traits: Traits = known.get(path) ?? JSON.parse(await readFile(path, "utf8"));
  known.set(path, traits);
  return traits;
}
