import { hash } from "node:crypto";
import { renameSync } from "node:fs";
import { cp, readFile, rename, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { withParity } from "../../src/snapshots/pages/parity.js";
import { flip } from "../support/rot.js";
import { CONTENT, contentOf, NEVER, range, storeWith, type TestStore } from "./store.js";

/** It is called before each call that changes the page store's names, or makes them durable. */
const hooks = vi.hoisted(() => ({ before: (_call: string) => {} }));
vi.mock("node:fs", async (original) => {
  const fs = await original<typeof import("node:fs")>();
  const hooked = ["renameSync", "rmSync", "fsyncSync"].map((call) => [
    call,
    (...args) => [hooks.before(call), fs[call](...args)][1],
  ]);
  return { ...fs, ...Object.fromEntries(hooked) };
});

const SMALLER = contentOf(range(1, 100));

async function expectNamedByContent(store: TestStore) {
  for (const name of await store.packs()) {
    expect(name).toContain(hash("sha256", await readFile(join(store.pagesDir, name))));
  }
}

/** One pack, half of which is no longer needed. */
async function halfNeeded() {
  const { store, id, isWhole } = await storeWith();
  const smaller = await store.add(SMALLER);
  for (const each of [id, smaller]) await store.compact(each);
  await store.snapshots.remove(id);
  const [full] = await store.packs();
  return { store, smaller, isWhole, full };
}

test("a pack that loses pages gets a new name, and its old one when they come back", async () => {
  const { store, smaller, isWhole, full } = await halfNeeded();
  const bytes = await readFile(join(store.pagesDir, full));
  await store.collect();
  expect(await store.packs()).toEqual([expect.not.stringContaining(full)]);
  await expectNamedByContent(store);

  // The pages of a ruined pack are stored anew, and so the same content makes the same pack again.
  await writeFile(join(store.pagesDir, (await store.packs())[0]), "ruined");
  await store.collect();
  await store.compact(await store.add(CONTENT));
  expect(await store.packs()).toEqual([full]);
  expect(bytes.equals(await readFile(join(store.pagesDir, full)))).toBe(true);
  expect(await isWhole(smaller, SMALLER)).toBe(true);
});

test.each([0, 1, 2])("a collection that dies at its step %i loses nothing", async (step) => {
  const { store, smaller, isWhole } = await halfNeeded();
  const calls: string[] = [];
  hooks.before = (call) => {
    if (calls.push(call) > step) throw new Error("died");
  };
  await expect(store.collect()).rejects.toThrow("died");
  hooks.before = () => {};
  // The folder is synced before the old file goes.
  expect(calls.slice(0, step + 1)).toEqual(
    ["renameSync", "fsyncSync", "rmSync"].slice(0, step + 1),
  );
  expect(await isWhole(smaller, SMALLER)).toBe(true);
  expect([await store.scrub(), await store.collect(), await store.pageCount()]).toEqual([
    [],
    [],
    100,
  ]);
  expect(await isWhole(smaller, SMALLER)).toBe(true);
});

test("two stores that kept different pages of one pack can be joined", async () => {
  const [one, other] = [await halfNeeded(), await storeWith()];
  const upper = contentOf(range(101, 100));
  const id = await other.store.add(upper);
  for (const each of [other.id, id]) await other.store.compact(each);
  await other.store.snapshots.remove(other.id);
  for (const { store } of [one, other]) await store.collect();

  for (const path of [`snapshots/${id}`, `pages/${(await other.store.packs())[0]}`]) {
    await cp(join(other.store.dir, path), join(one.store.dir, path), { recursive: true });
  }
  await one.store.collect();
  expect([await one.isWhole(one.smaller, SMALLER), await one.isWhole(id, upper)]).toEqual([
    true,
    true,
  ]);
});

test("a restore finds a pack that is replaced while it reads another", async () => {
  const { store, id } = await storeWith();
  const content = contentOf(range(1, 300));
  const later = await store.add(content);
  for (const each of [id, later]) await store.compact(each);
  const paths = (await store.packs()).map((name) => join(store.pagesDir, name));
  const bare = (path: string) => path.replace(/-\w+\.pack1$/, "");
  for (const path of paths) await rename(path, bare(path));
  store.onThrottle = () => {
    for (const path of paths.splice(0)) renameSync(bare(path), path);
  };
  await store.snapshots.expand(later, NEVER);
  expect(content.equals(await readFile(store.file(later, "memory")))).toBe(true);
});

test("a scrub reports a sound pack that lies under another's name", async () => {
  const { store, full } = await halfNeeded();
  await store.collect();
  await rename(join(store.pagesDir, (await store.packs())[0]), join(store.pagesDir, full));
  expect(await store.scrub()).toEqual([expect.stringContaining(`${full} does not match its name`)]);
});

test("the parity of a content never changes", () => {
  expect(hash("sha256", withParity(CONTENT))).toBe(
    "4acff830f77e36f29eaa167dd25484c3a58aad1003ab500c15d33d54ce432a69",
  );
});

// Release 0.1.0 compacted the odd pages from 1 to 399 and then those from 201 to 599, and collected
// the first snapshot. So it wrote one of these packs once, and the other twice.
test("the packs of release 0.1.0 are read as they are, and a scrub names them by content", async () => {
  const content = contentOf(range(100, 200).map((n) => 2 * n + 1));
  const { store, id, isWhole } = await storeWith(content);
  const release = new URL("./release-0.1.0/", import.meta.url).pathname;
  await cp(join(release, "pages"), store.pagesDir, { recursive: true });
  for (const part of ["memory", "disk"] as const) {
    await cp(join(release, "img.recipe"), `${store.file(id, part)}.recipe`);
    await rm(store.file(id, part));
  }
  expect([await isWhole(id), await store.collect(), await store.pageCount()]).toEqual([
    true,
    [],
    200,
  ]);

  expect(await store.scrub()).toEqual([]);
  await expectNamedByContent(store);
  for (const name of await store.packs()) await flip(join(store.pagesDir, name), 50);
  expect(await isWhole(id)).toBe(true);
  await expectNamedByContent(store);
});
