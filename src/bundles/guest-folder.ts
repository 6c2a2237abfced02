// The guest's half of a bundle as a plain folder, which can be carried to another host.
import { existsSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { z } from "zod";
import { invalid } from "../core/errors.js";
import { namesIn, readIfPresent } from "../host/files.js";
import { ARCH } from "../host/machine.js";
import { type BundleFiles, writeFolder } from "./bundle-file.js";
import { guestFiles } from "./guest-bundle.js";

/** It is written last, so a folder that has it was written in full. */
const INDEX = "guest-bundle.json";
const indexSchema = z.object({
  format: z.literal(1),
  arch: z.string(),
  files: z.array(z.string().startsWith("guest/")),
});

export async function writeGuestFolder(dir: string): Promise<void> {
  if ((await namesIn(dir)).length > 0) throw invalid(`${dir} is not empty. Name a new folder.`);
  const files = await guestFiles();
  await writeFolder(files, dir);
  const index: z.infer<typeof indexSchema> = { format: 1, arch: ARCH, files: Object.keys(files) };
  await writeFile(join(dir, INDEX), `${JSON.stringify(index, null, 2)}\n`);
}

export async function readGuestFolder(dir: string): Promise<BundleFiles> {
  const unusable = (why: string) =>
    invalid(`${dir} ${why}. Make one with "barista bundle DIR", on Linux for ${ARCH}.`);
  const index = parseIndex(await readIfPresent(join(dir, INDEX)));
  if (!index) throw unusable("is not a guest bundle that this version can read");
  if (index.arch !== ARCH) throw unusable(`is a guest bundle for ${index.arch}`);
  const missing = index.files.find((path) => !existsSync(join(dir, path)));
  if (missing) throw unusable(`is a guest bundle that lacks ${missing}`);
  return Object.fromEntries(index.files.map((path) => [path, resolve(dir, path)]));
}

function parseIndex(text = "") {
  try {
    return indexSchema.parse(JSON.parse(text));
  } catch {
    return undefined;
  }
}
