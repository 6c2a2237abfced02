import { randomUUID } from "node:crypto";
import { mkdtempSync } from "node:fs";
import { readFile, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { remove } from "../../src/host/files.js";
import { run } from "../../src/host/programs.js";
import type { ImageConfig } from "../../src/images/image-config.js";
import { ImageStore, type PullOptions, type StoredImage } from "../../src/images/image-store.js";
import { makeImage } from "../../src/images/make-image.js";

export function scratchDir(): string {
  const dir = mkdtempSync(join(tmpdir(), "barista images "));
  onTestFinished(() => remove(dir));
  return dir;
}

export function newStore(stallMs?: number) {
  const dir = join(scratchDir(), "store:1");
  const store = new ImageStore(dir, stallMs);
  const pull = (image: string, options: Partial<PullOptions> = {}) =>
    store.pull(image, { signal: new AbortController().signal, onProgress() {}, ...options });
  return { dir, store, pull };
}

/** A tiny image whose one file holds `mark`, which no other image has. */
export async function markedImage(config?: Partial<ImageConfig>, layout = scratchDir()) {
  const mark = randomUUID();
  const fill = (rootfs: string) => writeFile(join(rootfs, "mark"), mark);
  return { mark, layout, source: await makeImage(layout, "v1", fill, config) };
}

export async function foreignImage() {
  const image = await markedImage();
  await run("umoci", ["config", `--image=${image.layout}:v1`, "--architecture=s390x"]);
  return image;
}

export function markOf(image: StoredImage): Promise<string> {
  return readFile(join(image.rootfs, "mark"), "utf8");
}
