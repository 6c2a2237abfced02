import { chmod, mkdir, mkdtemp } from "node:fs/promises";
import { join } from "node:path";
import { remove } from "../host/files.js";

/** Runs work in a temporary folder inside `parent`, from which files can be renamed into place. */
export async function withStaging<T>(
  parent: string,
  work: (dir: string) => Promise<T>,
): Promise<T> {
  await mkdir(parent, { recursive: true });
  const staging = await mkdtemp(join(parent, ".staging-"));
  try {
    // apt downloads as a user of its own.
    await chmod(staging, 0o755);
    return await work(staging);
  } finally {
    await remove(staging);
  }
}
