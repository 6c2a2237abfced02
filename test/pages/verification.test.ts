import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { crc32 } from "node:zlib";
import { expect, onTestFinished, test, vi } from "vitest";
import { systemClock } from "../../src/core/clock.js";
import { ErrorReason } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { filesIn } from "../../src/snapshots/manifest.js";
import { flip } from "../support/rot.js";
import { CONTENT, NEVER, storeWith, type TestStore } from "./store.js";

const INVALIDATED = { reason: ErrorReason.SNAPSHOT_INVALIDATED };

const verify = (store: TestStore, id: string) => store.verifier.verify(id, () => true, NEVER);
const check = (store: TestStore, id: string) => store.snapshots.check(id, "memory", "quick");
const checksumOf = async (store: TestStore, id: string) =>
  (await filesIn(store.snapshots.folder(id, "memory")))[0].crc32;

/** A snapshot whose checksum is left for later, as a microVM's pause does. */
async function withoutChecksum() {
  const { store } = await storeWith();
  return { store, id: await store.add(CONTENT, false) };
}

test("after a restart, memory that has rotted is refused, and so is every copy of it", async () => {
  const { store, id } = await storeWith();
  await flip(store.file(id, "memory"), 100_000);
  store.restart();
  await expect(check(store, id)).rejects.toMatchObject(INVALIDATED);
  await expect(check(store, await store.copy(id))).rejects.toMatchObject(INVALIDATED);
  await expect(verify(store, id)).rejects.toMatchObject(INVALIDATED);
});

test("memory that was verified ahead is not read again, under any of its names", async () => {
  const { store, id } = await storeWith();
  store.restart();
  expect(await verify(store, id)).toBe(true);
  // A check that read the file would find this.
  await flip(store.file(id, "memory"), 100_000);
  await expect(check(store, await store.copy(id))).resolves.toBeUndefined();
});

test("an expanded file that has rotted is expanded again, after a restart or a scrub", async () => {
  const { store, id } = await storeWith();
  await store.compact(id);
  const path = store.file(id, "memory");
  for (const notice of [
    () => store.restart(),
    () => store.snapshots.check(id, "memory", "thorough"),
  ]) {
    await store.snapshots.expand(id, NEVER);
    await flip(path, 100_000);
    await notice();
    await store.snapshots.expand(id, NEVER);
    expect((await readFile(path)).equals(CONTENT)).toBe(true);
  }
  expect(store.findings).toEqual([expect.stringContaining(`${path} was damaged`)]);
});

test("memory with no checksum is restored, and it and its copies are given one", async () => {
  const { store, id } = await withoutChecksum();
  const copy = await store.copy(id);
  expect(store.verifier.owed()).toEqual([id, copy]);
  expect(await verify(store, copy)).toBe(true);
  expect(store.verifier.owed()).toEqual([id]);

  store.restart();
  await check(store, id);
  expect(await verify(store, id)).toBe(true);
  for (const each of [id, copy]) expect(await checksumOf(store, each)).toBe(crc32(CONTENT));
});

test("a checksum is not taken of memory that is in use, or comes into use", async () => {
  const { store, id } = await withoutChecksum();
  expect(await store.verifier.verify(id, () => false, NEVER)).toBe(false);
  const verifying = verify(store, id);
  await store.snapshots.allowChanges(id, "img");
  expect(await verifying).toBe(false);
  const manifest = await readFile(join(store.snapshots.folder(id, "memory"), "manifest.json"));
  expect(String(manifest)).not.toContain("crc32");
  expect(store.verifier.owed()).toEqual([id]);
});

test("memory that a runtime has changed in place is still restored, also after a crash", async () => {
  const { store, id } = await storeWith();
  await store.snapshots.allowChanges(id, "img");
  await flip(store.file(id, "memory"), 100_000);
  store.restart();
  await check(store, id);

  await verify(store, id);
  await flip(store.file(id, "memory"), 200_000);
  store.restart();
  await expect(check(store, id)).rejects.toMatchObject(INVALIDATED);
});

test("verifying ahead waits during a wake, and the wake's own check does not wait for it", async () => {
  const { store, id } = await storeWith();
  store.restart();
  let endWait = () => {};
  const sleep = vi.spyOn(systemClock, "sleep");
  onTestFinished(() => sleep.mockRestore());
  sleep.mockImplementationOnce(() => new Promise((resolve) => (endWait = resolve)));
  store.compactor.giveWay(true);
  const verifying = verify(store, id);
  await vi.waitFor(() => expect(sleep).toHaveBeenCalled(), 30_000);
  await check(store, id);
  endWait();
  expect(await verifying).toBe(true);
});
