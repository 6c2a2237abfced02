// Unpacking is most of what it costs to run a large image. So the first node of a run pulls it, and
// later ones are given a copy of the result. Their own pull then finds the image present.
import { existsSync, readFileSync } from "node:fs";
import { mkdir, mkdtemp, rename } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { hasErrno } from "../../src/core/errors.js";
import { remove } from "../../src/host/files.js";
import { run } from "../../src/host/programs.js";

/** The layouts of images.ts and debian-image.ts that are large. They never change. */
const LARGE = /^oci:(.*\/barista-test[^/]*\/(?:node|python|debian)-[\da-f]{16}):latest$/;

/** Has `pull` bring the image into the data directory, with as little unpacking as possible. */
export async function pullSeeded(image: string, dataDir: string, pull: () => Promise<unknown>) {
  const { SEED_IMAGES } = process.env;
  const layout = LARGE.exec(image)?.[1];
  if (!SEED_IMAGES || !layout) return;
  const { digest } = JSON.parse(readFileSync(join(layout, "index.json"), "utf8")).manifests[0];
  const name = digest.replace(":", "-");
  const [seed, own] = [join(SEED_IMAGES, name), join(dataDir, "images", name)];
  if (existsSync(own)) return;
  if (existsSync(seed)) await copyImage(seed, own, SEED_IMAGES);
  await pull();
  if (existsSync(own) && !existsSync(seed)) await copyImage(own, seed, SEED_IMAGES);
}

/**
 * The copy appears whole, unless another has come first. With links in place of copies, one node
 * would change the times of files that another is packing.
 */
async function copyImage(from: string, to: string, scratch: string) {
  const draft = await mkdtemp(join(scratch, `draft-${basename(to)}-`));
  try {
    const parts = ["image.json", "rootfs"].map((name) => join(from, name));
    await run("cp", ["--archive", ...parts, draft], { timeoutMs: 300_000 });
    await mkdir(dirname(to), { recursive: true, mode: 0o700 });
    await rename(draft, to);
  } catch (error) {
    if (!hasErrno(error, "ENOTEMPTY")) throw error;
  } finally {
    await remove(draft);
  }
}
