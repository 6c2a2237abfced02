import { cp, readFile, rm, stat, truncate, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, test } from "vitest";
import { ErrorReason } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { flip, overwrite } from "../support/rot.js";
import { CONTENT, contentOf, NEVER, PAGE, range, storeWith } from "./store.js";

const INVALIDATED = { reason: ErrorReason.SNAPSHOT_INVALIDATED };

test("a file of several packs is stored once, also when its pages have shifted", async () => {
  const pages = range(1, 9000);
  const { store, id, isWhole } = await storeWith(contentOf(pages));
  const shifted = contentOf([20_000, ...pages.slice(0, 5000), 0, 20_002, ...pages.slice(5001)]);
  const other = await store.add(shifted);
  await store.compact(id);
  await store.compact(other);

  expect(await store.names(id)).toEqual(["img.recipe", "manifest.json"]);
  expect([await store.pageCount(), (await store.packs()).length]).toEqual([9002, 4]);
  // Half of the pages are text.
  expect((await store.compactor.size()).allocatedBytes).toBeLessThan(0.55 * 9000 * PAGE);
  expect([await isWhole(id), await isWhole(other, shifted)]).toEqual([true, true]);
});

test("a disk's holes take no room, in the store or afterwards", async () => {
  const { store, id } = await storeWith(
    contentOf([...Array(3000).fill(0), 2, ...Array(999).fill(0)]),
  );
  await store.compact(id);
  const { size, blocks } = await stat(store.file(await store.copy(id), "disk"));
  expect([await store.pageCount(), size, blocks * 512]).toEqual([1, 4000 * PAGE, PAGE]);
});

test("memory that has rotted is not compacted, and its file is kept", async () => {
  const { store, id } = await storeWith();
  await flip(store.file(id, "memory"), 100_000);
  await expect(store.compact(id)).rejects.toMatchObject(INVALIDATED);
  expect(await store.names(id)).toEqual(["img", "manifest.json"]);
});

/** More than the parity makes up for. */
const ruin = (path: string, offset = 250_000) => overwrite(path, offset, 100_000);

const HARMS = {
  "many pages are ruined": (path) => ruin(path),
  "its header and more is ruined": (path) => ruin(path, 0),
  "it is cut short": (path) => truncate(path, 100_000),
  "it is missing": (path) => rm(path),
};

test.each(Object.keys(HARMS))("a pack is never believed if %s", async (harm) => {
  const { store, id, isWhole } = await storeWith();
  await store.compact(id);
  const [name] = await store.packs();
  await HARMS[harm](join(store.pagesDir, name));
  const [pack] = name.split("-");

  const damage = { ...INVALIDATED, message: expect.stringContaining(pack) };
  await expect(store.snapshots.expand(id, NEVER)).rejects.toMatchObject(damage);
  await expect(store.snapshots.check(id, "memory", "thorough")).rejects.toMatchObject(damage);
  await expect(store.copy(id)).rejects.toMatchObject(damage);
  expect(await store.names(id)).toEqual(["damaged", "img.recipe", "manifest.json"]);

  // A new snapshot with those pages does not come to depend on it.
  const content = contentOf(range(1, 201));
  const later = await store.add(content);
  await store.compact(later);
  expect(store.findings).toEqual([expect.stringMatching(`${pack}.* could not be repaired`)]);
  expect(await isWhole(later, content)).toBe(true);
});

test("an expanded file mends the pages that have rotted since", async () => {
  const { store, id } = await storeWith();
  await store.compact(id);
  await store.snapshots.expand(id, NEVER);
  await ruin(join(store.pagesDir, (await store.packs())[0]));
  await store.compact(id);
  expect(store.findings[0]).toMatch(/could not be repaired. Its pages .* are stored anew/);
  expect(await store.names(id)).toEqual(["img.recipe", "manifest.json"]);
  await store.snapshots.expand(id, NEVER);
  expect((await readFile(store.file(id, "memory"))).equals(CONTENT)).toBe(true);
});

test("a snapshot's folder and its packs are all that another store needs", async () => {
  const [{ store, id }, other] = [await storeWith(), await storeWith(contentOf([2]))];
  await store.compact(id);
  for (const path of [`snapshots/${id}`, ...(await store.packs()).map((it) => `pages/${it}`)]) {
    await cp(join(store.dir, path), join(other.store.dir, path), { recursive: true });
  }
  expect(await other.isWhole(id, CONTENT)).toBe(true);
  const manifest = await readFile(
    join(other.store.snapshots.folder(id, "memory"), "manifest.json"),
  );
  expect(JSON.parse(String(manifest)).snapshot.snapshotId).toBe(id);
});

test("a collection leaves a damaged pack as it is, and names it", async () => {
  const { store, id } = await storeWith();
  const smaller = await store.add(contentOf(range(100, 101)));
  for (const each of [id, smaller]) await store.compact(each);
  const [pack] = await store.packs();
  await ruin(join(store.pagesDir, pack));
  await store.snapshots.remove(id);
  expect(await store.collect()).toEqual([expect.stringContaining(pack)]);
  expect(await store.pageCount()).toBe(200);
});

test("nothing is collected while a recipe cannot be read", async () => {
  const { store, id, isWhole } = await storeWith();
  await store.compact(id);
  const [recipe] = await store.snapshots.recipesOf(id);
  const original = await readFile(recipe);
  await truncate(recipe, 20);
  await expect(store.collect()).rejects.toThrow(/img.recipe cannot be read/);
  await writeFile(recipe, original);
  expect(await isWhole(id)).toBe(true);
});

test("in the background, a pack is not rewritten for a few pages", async () => {
  const { store, id } = await storeWith();
  const smaller = await store.add(contentOf(range(1, 190)));
  for (const each of [id, smaller]) await store.compact(each);
  await store.snapshots.remove(id);
  await store.collect("most");
  expect(await store.pageCount()).toBe(200);
  await store.collect("all");
  expect(await store.pageCount()).toBe(190);
});

test("a compaction gives way to a use of its snapshot, which finds the file in place", async () => {
  const { store, id } = await storeWith();
  let expanding: Promise<void> | undefined;
  store.onThrottle = () => {
    expanding ??= store.snapshots.expand(id, NEVER);
  };
  expect(await store.compact(id)).toBe(false);
  await expanding;
  expect(await store.names(id)).toEqual(["img", "manifest.json"]);
  expect(store.compactor.unusedSince(Date.now())).toEqual([id]);
});

test("a snapshot that is copied and deleted during a collection's search keeps its pages", async () => {
  const { store, id, isWhole } = await storeWith();
  await store.compact(id);
  let moving: Promise<string> | undefined;
  store.beforeJob = async (job) => {
    if (job !== "mark") return;
    const copy = await store.copy(id);
    moving = store.snapshots.remove(id).then(() => copy);
    await Promise.race([moving, new Promise((resolve) => setTimeout(resolve, 200))]);
  };
  await store.collect();
  expect(await isWhole(await moving)).toBe(true);
});
