import { expect, test } from "vitest";
import { etcdInMemory } from "../../test/model/etcd.js";
import { SharedRows } from "../backups/shared-rows.js";
import { systemClock } from "../core/clock.js";
import { Journal } from "../journal/journal.js";
import { openDatabase } from "../journal/schema.js";
import { directWriter } from "../journal/writer.js";
import { RowSync } from "./row-sync.js";

const { signal } = new AbortController();
const bucket = { key: { seal: (_, bytes) => bytes, open: (_, bytes) => bytes } };

function member(store, checkIsCurrent = async () => {}) {
  const db = openDatabase(":memory:");
  const journal = new Journal(db, directWriter(db), systemClock);
  const rows = new SharedRows(journal, {});
  const rowSync = new RowSync({ store, journal, bucket, rows, checkIsCurrent });
  return { rows, rowSync, sync: () => rowSync.sync(signal), paths: () => [...rows.read().keys()] };
}

test("a node that is out of date gives nothing to an etcd that is new to it", async () => {
  const store = { ...etcdInMemory() };
  let isCurrent = true;
  const stale = member(store, async () => void (isCurrent || expect.unreachable("taken over")));
  await stale.rows.apply("keys/red/ci/00", Uint8Array.of(10, 1, 65));
  await stale.sync();
  // An etcd that it knows needs no word from the bucket.
  isCurrent = false;
  await stale.rowSync.checkMayWrite();

  Object.assign(store, etcdInMemory());
  const founder = member(store);
  await founder.sync();
  await expect(stale.sync()).rejects.toThrow("taken over");
  await expect(stale.rowSync.checkMayWrite()).rejects.toThrow("taken over");
  await founder.sync();
  expect(founder.paths()).toEqual([]);
});

test("a key that was revoked does not come back from a node that never heard that it was sent", async () => {
  const etcd = etcdInMemory();
  let losesReplies = false;
  const store = {
    ...etcd,
    async commit(conditions, changes) {
      const revision = await etcd.commit(conditions, changes);
      if (losesReplies) throw new Error("The reply was lost.");
      return revision;
    },
  };
  const [a, b] = [member(store), member(store)];
  const path = "keys/red/ci/00";
  await a.sync();
  await a.rows.apply(path, Uint8Array.of(10, 1, 65));
  losesReplies = true;
  await expect(a.sync()).rejects.toThrow("lost");
  losesReplies = false;
  await b.sync();
  expect(b.paths()).toEqual([path]);

  await b.rows.apply(path, undefined);
  for (const it of [b, a, b]) await it.sync();
  expect([a.paths(), b.paths()]).toEqual([[], []]);
});
