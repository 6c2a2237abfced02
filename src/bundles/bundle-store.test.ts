import { mkdir, mkdtemp, readdir, readFile, stat, symlink, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { remove } from "../host/files.js";
import { BundleStore } from "./bundle-store.js";

async function setUp() {
  const root = await mkdtemp(join(tmpdir(), "barista-bundles-"));
  onTestFinished(() => remove(root));
  const source = join(root, "source");
  await writeFile(source, "one /a/b", { mode: 0o600 });
  const dir = join(root, "store");
  const store = new BundleStore(dir);
  const read = (ref: string, path: string) => readFile(join(store.path(ref), path), "utf8");
  return { root, source, dir, store, read };
}

test("a ref depends on paths and contents, and on nothing else", async () => {
  const { store, source } = await setUp();
  const b = Buffer.from("b");
  const [ref, ...others] = await Promise.all([
    store.add({ a: source, b }),
    store.add({ b, a: Buffer.from("one /a/b") }),
    store.add({ c: source, b }),
    store.add({ a: b, b }),
  ]);
  expect(others.map((other) => other === ref)).toEqual([true, false, false]);
  expect(await store.list()).toHaveLength(3);
});

test("a bundle is a copy, so a changed source makes another", async () => {
  const { root, store, source, read } = await setUp();
  await symlink(source, join(root, "link"));
  const first = await store.add({ a: join(root, "link") });
  await writeFile(source, "changed");
  const second = await store.add({ a: join(root, "link") });
  expect([await read(first, "a"), await read(second, "a")]).toEqual(["one /a/b", "changed"]);
  expect(JSON.parse(await read(first, "bundle.json")).format).toBe(1);
});

test("anyone may read and run a bundle's files", async () => {
  const { store, source } = await setUp();
  const bundle = store.path(await store.add({ "x/y/a": source }));
  const mode = async (path: string) => (await stat(join(bundle, path))).mode & 0o7777;
  expect(await Promise.all(["x", "x/y", "x/y/a"].map(mode))).toEqual([0o755, 0o755, 0o555]);
});

test("a later store writes nothing for what is already there", async () => {
  const { store, source, dir } = await setUp();
  const ref = await store.add({ a: source });
  await writeFile(join(dir, "scratch"), "untouched");
  expect(await new BundleStore(dir).add({ a: source })).toBe(ref);
  expect(await readFile(join(dir, "scratch"), "utf8")).toBe("untouched");
});

test("bundles share a file, which outlives the removal of one", async () => {
  const { store, source, read } = await setUp();
  const first = await store.add({ a: source });
  const second = await store.add({ b: source });
  expect((await stat(join(store.path(second), "b"))).nlink).toBe(2);
  await store.remove(first);
  await store.remove(first);
  expect([store.has(first), await read(second, "b")]).toEqual([false, "one /a/b"]);
});

test("what a crash left behind does no harm", async () => {
  const { store, source, dir } = await setUp();
  await mkdir(join(dir, "scratch/half"), { recursive: true });
  await writeFile(join(dir, "hashes.json"), '{"hash');
  const ref = await store.add({ a: source });
  expect((await readdir(store.path(ref))).sort()).toEqual(["a", "bundle.json"]);
});

test("a patched copy takes only text of the same length, and a failure leaves no bundle", async () => {
  const { store, source, dir, read } = await setUp();
  await expect(store.add({ a: { source, replace: { "/a/b": "/c" } } })).rejects.toThrow("lengths");
  expect(await readdir(dir)).toEqual([]);
  await store.add({ a: source });
  const ref = await store.add({ a: { source, replace: { "/a/b": "/c/d" } } });
  expect(await read(ref, "a")).toBe("one /c/d");
});

test("no path or ref leads out of the store", async () => {
  const { store, source } = await setUp();
  for (const path of ["../a", "/a", "", "bundle.json"]) {
    await expect(store.add({ [path]: source })).rejects.toThrow("plain relative path");
  }
  expect(() => store.path("..")).toThrow("not a bundle ref");
  expect(store.has("..")).toBe(false);
});

test("a source that was only touched is not copied again, and so needs no room", async () => {
  const { store, source, dir } = await setUp();
  const files = { a: source, b: { source, replace: { "/a/b": "/c/d" } } };
  const ref = await store.add(files);
  // Making a bundle begins by clearing this away.
  await mkdir(join(dir, "scratch"));
  await writeFile(source, "one /a/b");
  expect(await store.add(files)).toBe(ref);
  expect(await readdir(dir)).toContain("scratch");
});
