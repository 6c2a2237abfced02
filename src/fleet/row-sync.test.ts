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
  const member = () => {
    const db = openDatabase(":memory:");
    const journal = new Journal(db, directWriter(db), systemClock);
    const rows = new SharedRows(journal, {});
    const rowSync = new RowSync({ store, journal, bucket, rows });
    return { rows, sync: () => rowSync.sync(signal), paths: () => [...rows.read().keys()] };
  };
  const [a, b] = [member(), member()];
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
