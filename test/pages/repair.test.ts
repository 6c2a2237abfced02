import { readFile, stat, truncate, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { readRecipeWithoutRepair } from "../../src/snapshots/pages/expand.js";
import { Pack } from "../../src/snapshots/pages/pack.js";
import { flip, overwrite } from "../support/rot.js";
import { CONTENT, contentOf, PAGE, range, storeWith } from "./store.js";

/** A sector that cannot be read until it is written again, as on a disk. */
const lost = vi.hoisted(() => ({ ino: 0, offset: 0 }));
vi.mock("node:fs", async (original) => {
  const fs = await original<typeof import("node:fs")>();
  const covers = (fd: number, position: number, length: number) =>
    fs.fstatSync(fd).ino === lost.ino &&
    position < lost.offset + 4096 &&
    lost.offset < position + length;
  return {
    ...fs,
    readSync(fd, buffer, at, length, position) {
      if (covers(fd, position, length)) throw Object.assign(new Error("EIO"), { code: "EIO" });
      return fs.readSync(fd, buffer, at, length, position);
    },
    writeSync(fd, buffer, at, length, position) {
      if (covers(fd, position, buffer.length - at)) lost.ino = 0;
      return fs.writeSync(fd, buffer, at, length, position);
    },
  };
});

const repairOf = (path: string) =>
  expect.stringMatching(`${path.slice(-40)} was damaged, and has been repaired$`);

async function compacted(content = CONTENT) {
  const made = await storeWith(content);
  const { store, id } = made;
  await store.compact(id);
  const [name] = await store.packs();
  const [recipe] = await store.snapshots.recipesOf(id);
  const pack = join(store.pagesDir, name);
  const contentBytes = {
    pack: Pack.withoutRepair(store.pagesDir, name, (it) => it.verify()),
    recipe: readRecipeWithoutRepair(recipe).end,
  };
  return { ...made, pack, recipe, contentBytes };
}

const HARMS = {
  "a flipped bit": (path, offset) => flip(path, offset + 2),
  "a sector of zeros": (path, offset) => overwrite(path, offset, PAGE, 0),
  "rubbish across two sectors": (path, offset) => overwrite(path, offset + 2000, PAGE),
  "a sector that cannot be read": async (path, offset) =>
    Object.assign(lost, { ino: (await stat(path)).ino, offset }),
};

test.each(Object.keys(HARMS))("a scrub repairs %s anywhere in a pack or a recipe", async (harm) => {
  const { store, pack, recipe } = await compacted(contentOf(range(1, 70)));
  for (const path of [pack, recipe]) {
    const original = await readFile(path);
    for (let offset = 0; offset < original.length; offset += PAGE) {
      await HARMS[harm](path, offset);
      const isHarmed = lost.ino !== 0 || !original.equals(await readFile(path));
      expect(await store.scrub()).toEqual(isHarmed ? [repairOf(path)] : []);
      expect(original.equals(await readFile(path)), `${path} at ${offset}`).toBe(true);
    }
  }
  expect(await store.scrub()).toEqual([]);
});

test.each(Object.keys(HARMS))("a restore repairs %s, and reports it", async (harm) => {
  const { store, id, isWhole, pack, recipe, contentBytes } = await compacted();
  const lastSector = Math.floor((contentBytes.pack - 2001) / PAGE) * PAGE;
  // The pack's header, a block, and its last block, which is short.
  for (const offset of [0, 50 * PAGE, lastSector]) {
    await HARMS[harm](pack, offset);
    expect(await isWhole(id)).toBe(true);
    expect(store.findings.splice(0)).toEqual([repairOf(pack)]);
  }
  await HARMS[harm](recipe, 0);
  expect(await isWhole(id)).toBe(true);
});

test("a full pack gets over the loss of a whole block, for under 4 % of its size", async () => {
  const pages = range(1, 4096).map((n) => 2 * n);
  const { store, id, isWhole, pack, contentBytes } = await compacted(contentOf(pages));
  expect((await stat(pack)).size).toBeLessThan(1.04 * contentBytes.pack);
  await overwrite(pack, 5_000_000, 65 * PAGE);
  expect(await isWhole(id)).toBe(true);
  expect(store.findings).toEqual([repairOf(pack)]);
});

test("a pack of one page is repaired too", async () => {
  const { id, isWhole, pack } = await compacted(contentOf([1, ...Array(99).fill(0)]));
  await overwrite(pack, 0, PAGE);
  expect(await isWhole(id)).toBe(true);
});

test("a compaction and a collection repair the damage that they meet, and report it", async () => {
  const { store, id, isWhole, pack } = await compacted();
  const content = contentOf(range(1, 150));
  const later = await store.add(content);
  await flip(pack, 100_000);
  await store.compact(later);
  expect([store.findings.splice(0), await store.pageCount()]).toEqual([[repairOf(pack)], 200]);

  const [recipe] = await store.snapshots.recipesOf(later);
  await Promise.all([flip(pack, 100_000), flip(recipe, 20), store.snapshots.remove(id)]);
  expect(await store.collect()).toEqual([]);
  expect(store.findings).toEqual([repairOf(recipe), repairOf(pack)]);
  // The pack has been rewritten with fewer pages, and has parity again.
  await flip(join(store.pagesDir, (await store.packs())[0]), 100_000);
  expect([await isWhole(later, content), await store.pageCount()]).toEqual([true, 150]);
});

test("files that have no parity are read, and a scrub adds it without a word", async () => {
  const { store, id, isWhole, contentBytes, ...paths } = await compacted();
  const kinds = ["pack", "recipe"] as const;
  for (const kind of kinds) await truncate(paths[kind], contentBytes[kind]);
  expect(await isWhole(id)).toBe(true);
  expect(await store.scrub()).toEqual([]);
  for (const kind of kinds) await flip(paths[kind], 20);
  expect(await isWhole(id)).toBe(true);
});

test("a scrub replaces parity that is cut short", async () => {
  const { store, pack, contentBytes } = await compacted();
  const original = await readFile(pack);
  await truncate(pack, contentBytes.pack + 5000);
  expect(await store.scrub()).toEqual([repairOf(pack)]);
  expect(original.equals(await readFile(pack))).toBe(true);
});

test("damage beyond repair is reported as such, and the file is left as it is", async () => {
  const { store, pack, contentBytes } = await compacted();
  const original = await readFile(pack);
  const harms = [
    () => overwrite(pack, 100_000, 100_000),
    // Parity over damaged content would vouch for it.
    () => truncate(pack, contentBytes.pack).then(() => flip(pack, 100_000)),
  ];
  for (const harm of harms) {
    await writeFile(pack, original);
    await harm();
    const damaged = await readFile(pack);
    const finding = expect.stringMatching(`${pack.slice(-64)} .*could not be repaired$`);
    expect(await store.scrub()).toEqual([finding]);
    expect(damaged.equals(await readFile(pack))).toBe(true);
  }
});
