import { create } from "@bufbuild/protobuf";
import { describe, expect, test, vi } from "vitest";
import { SimulatedClock } from "../../test/model/clock.js";
import { Bucket, FLEET, sortable } from "../bucket/bucket.js";
import { StoreKey } from "../bucket/store-key.js";
import { newId } from "../core/ids.js";
import { HeadSchema, HeadSummarySchema } from "../gen/barista/journal/v1/bucket_pb.js";
import { InstanceRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import {
  CapsuleObjectType,
  InstanceState,
  SnapshotKind,
  SnapshotOrigin,
  SnapshotSchema,
  SnapshotTier,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { Custody } from "../instances/custody.js";
import { Journal } from "../journal/journal.js";
import { asInstanceRecord, manifestOf } from "../journal/records.js";
import { openDatabase } from "../journal/schema.js";
import { directWriter } from "../journal/writer.js";
import { adoptInstance } from "./adoption.js";
import { Backups } from "./backups.js";
import { latestIn, snapshotIdIn } from "./contents.js";
import { TEMPLATE_PREFIX } from "./templates.js";

const { signal } = new AbortController();
const PACK = "objects/0/pack";

/** A node of a fleet that has taken a paused instance and its snapshot from a bucket in memory. */
async function newWorld() {
  const [db, clock] = [openDatabase(":memory:"), new SimulatedClock()];
  const journal = new Journal(db, directWriter(db), clock);
  const stored = new Map<string, Uint8Array>();
  const objects = {
    put: async (name, bytes) => void stored.set(name, bytes),
    get: async (name) => stored.get(name),
    delete: async (name) => void stored.delete(name),
    list: (prefix) => [...stored.keys()].filter((it) => it.startsWith(prefix)).sort(),
  };
  const bucket = new Bucket(objects as never, new StoreKey("a key"), FLEET);
  await bucket.addMark("owner", undefined, FLEET, signal);

  const [id, pauseSnapshotId, snapshotId] = [newId(), newId(), newId()];
  const instance = { spec: { instanceId: id }, resources: {}, runtime: "toy" };
  const record = asInstanceRecord(
    create(InstanceRecordSchema, {
      instance: { ...instance, state: InstanceState.PAUSED },
      pauseSnapshotId,
    }),
  );
  const backupOf = (snapshotId: string, origin: SnapshotOrigin) => ({
    manifest: manifestOf(
      record,
      create(SnapshotSchema, {
        ...{ snapshotId, instanceId: id, origin, createdAt: { seconds: 1n } },
        ...{ kind: SnapshotKind.MEMORY_AND_DISK, tier: SnapshotTier.OBJECT_STORE },
      }),
    ),
    parts: [
      { type: CapsuleObjectType.DISK },
      { type: CapsuleObjectType.MEMORY, files: [{ packs: [PACK] }] },
    ],
  });
  const head = create(HeadSchema, {
    record,
    isAtRest: true,
    rest: backupOf(pauseSnapshotId, SnapshotOrigin.PAUSE),
    snapshots: [backupOf(snapshotId, SnapshotOrigin.REQUESTED)],
  });
  async function putHead(epoch: number, count: number) {
    const name = `heads/${id}/${sortable(epoch)}-${sortable(count)}-${newId()}`;
    await bucket.publish(name, head, "0", signal);
    return name;
  }
  const name = await putHead(1, 1);
  await journal.commit((tx) => adoptInstance(tx, { name, head }, { epoch: 1n, held: false }));

  const sandboxes = { runtimes: [{ name: "toy", capabilities: { capsuleExport: true } }] };
  const custody = new Custody();
  const { uploader, templates } = new Backups(
    { journal, bucket, clock, sandboxes, custody } as never,
    {
      offloadAfterMs: 0,
      backupEveryMs: 0,
    },
  );
  return {
    ...{
      db,
      stored,
      objects,
      bucket,
      journal,
      custody,
      uploader,
      templates,
      id,
      pauseSnapshotId,
      snapshotId,
      putHead,
    },
    upload: () => uploader.instance(id, signal),
    status: () => custody.backupOf(journal.read.instance(id)),
    heads: () => bucket.names(`heads/${id}/`, signal),
    lastHead: async () => (await bucket.lastHead(id, signal))?.head,
  };
}

describe("an upload", () => {
  test("comes after the bucket's last head, even one that the journal does not know", async () => {
    const { journal, id, putHead, upload, heads } = await newWorld();
    await putHead(1, 7);
    await upload();
    expect(await heads()).toEqual([journal.read.heads.summary(id).name]);
  });

  test("removes no head of a later owner", async () => {
    const { journal, id, snapshotId, putHead, upload, heads } = await newWorld();
    const theirs = await putHead(2, 1);
    await journal.commit((tx) => {
      tx.deleteSnapshot(snapshotId);
      Object.assign(tx.edit(id), { isOffloaded: false }).instance.state = InstanceState.DESTROYED;
    });
    await upload();
    expect(await heads()).toEqual([theirs]);
  });

  test("is safe in a fleet only once etcd names it", async () => {
    const { uploader, id, upload, status, heads } = await newWorld();
    uploader.announce = () => Promise.reject(new Error("etcd is down"));
    await expect(upload()).rejects.toThrow("etcd is down");
    await expect(upload()).rejects.toThrow("etcd is down");
    const [, sent] = await heads();
    expect(status()).toMatchObject({ isCurrent: false, takenAt: { seconds: 1n } });

    uploader.announce = async () => {};
    await upload();
    expect([status().isCurrent, uploader.isDue(id), await heads()]).toEqual([true, false, [sent]]);
  });

  test("is no longer safe once the bucket has lost its head", async () => {
    const { uploader, id, upload, status, stored, heads } = await newWorld();
    await upload();
    expect([await uploader.checkHead(id, signal), status().isCurrent]).toEqual([true, true]);
    stored.delete((await heads())[0]);
    expect([await uploader.checkHead(id, signal), status().isCurrent]).toEqual([false, false]);
  });

  test("replaces the lost head of an offloaded instance, unless its files are lost too", async () => {
    const { uploader, bucket, id, snapshotId, upload, status, stored, heads, lastHead } =
      await newWorld();
    const loseHead = async () => {
      stored.delete((await heads())[0]);
      await uploader.checkHead(id, signal);
    };
    await bucket.put(PACK, Uint8Array.of(1), signal);
    await upload();
    await loseHead();
    await upload();
    expect([status().isCurrent, (await lastHead()).snapshots.map(snapshotIdIn)]).toEqual([
      true,
      [snapshotId],
    ]);

    stored.delete(PACK);
    await loseHead();
    await expect(upload()).rejects.toThrow("no longer has all of it");
    expect(status().isCurrent).toBe(false);
  });

  test("leaves the files of a lost head to no collection", async () => {
    const { bucket, custody, stored, heads } = await newWorld();
    for (const name of [PACK, "objects/0/garbage"])
      await bucket.put(name, Uint8Array.of(1), signal);
    stored.delete((await heads())[0]);
    await custody.collect(signal);
    expect(await bucket.names("objects/", signal)).toEqual([PACK]);
  });

  test("names the one snapshot whose files are lost with the head", async () => {
    const { bucket, journal, id, snapshotId, stored, upload, heads, lastHead } = await newWorld();
    await bucket.put(PACK, Uint8Array.of(1), signal);
    await journal.commit((tx) => {
      const head = tx.read.heads.find(id);
      head.snapshots[0].parts[1].files[0].packs = ["objects/0/lost"];
      tx.heads.put(id, tx.read.heads.summary(id), head);
    });
    stored.delete((await heads())[0]);
    await expect(upload()).rejects.toThrow(`The snapshot ${snapshotId} is only in the bucket`);
    await journal.commit((tx) => tx.deleteSnapshot(snapshotId));
    await upload();
    expect((await lastHead()).rest.parts[1].files[0].packs).toEqual([PACK]);
  });

  test("finishes a repair that was cut short, with a head that comes after the lost one", async () => {
    const { bucket, objects, uploader, id, stored, upload, status, heads } = await newWorld();
    await bucket.put(PACK, Uint8Array.of(1), signal);
    await upload();
    const [lost] = await heads();
    stored.delete(lost);
    await uploader.checkHead(id, signal);
    vi.spyOn(objects, "delete").mockRejectedValueOnce(new Error("cut short"));
    await expect(upload()).rejects.toThrow("cut short");
    expect((await heads()).map((it) => it > lost)).toEqual([true]);
    await upload();
    expect(status().isCurrent).toBe(true);
  });

  test("does not put an old head over the later one that has replaced it", async () => {
    const { uploader, bucket, id, upload, stored, heads, putHead } = await newWorld();
    await bucket.put(PACK, Uint8Array.of(1), signal);
    await upload();
    const later = await putHead(1, 9);
    stored.delete((await heads())[0]);
    await uploader.checkHead(id, signal);
    await expect(upload()).rejects.toThrow("no longer has all of it");
    expect(await heads()).toEqual([later]);
  });

  test("replaces the lost head of an offloaded template", async () => {
    const { templates, bucket, journal, id, snapshotId, stored } = await newWorld();
    await bucket.put(PACK, Uint8Array.of(1), signal);
    const subject = `${TEMPLATE_PREFIX}base`;
    const name = `heads/${subject}/${newId()}`;
    const { snapshots } = journal.read.heads.find(id);
    const head = create(HeadSchema, { template: { name: "base", snapshotId }, snapshots });
    await journal.commit((tx) => tx.heads.put(subject, create(HeadSummarySchema, { name }), head));
    await templates.checkHead(subject, signal);
    expect(stored.has(name)).toBe(true);
  });

  test("keeps a template whose row is damaged, and removes one that is gone beside it", async () => {
    const { db, bucket, journal, templates } = await newWorld();
    for (const name of ["damaged", "gone"]) {
      const summary = create(HeadSummarySchema, { name: `heads/${TEMPLATE_PREFIX}${name}/1` });
      const head = create(HeadSchema, { template: { project: "default", name } });
      await bucket.publish(summary.name, head, "0", signal);
      await journal.commit((tx) => tx.heads.put(TEMPLATE_PREFIX + name, summary, head));
    }
    db.prepare("INSERT INTO templates VALUES ('default', 'damaged', '', x'ff')").run();
    await templates.sync(signal);
    expect(await bucket.names(`heads/${TEMPLATE_PREFIX}`, signal)).toEqual([
      `heads/${TEMPLATE_PREFIX}damaged/1`,
    ]);
  });

  test("keeps a snapshot whose row is damaged", async () => {
    const { db, snapshotId, upload, lastHead } = await newWorld();
    db.prepare("UPDATE snapshots SET record = x'ff' WHERE id = ?").run(snapshotId);
    await upload();
    expect((await lastHead()).snapshots.map(snapshotIdIn)).toEqual([snapshotId]);
  });

  test("drops the memory of an offloaded instance whose pause has been deleted", async () => {
    const { journal, id, pauseSnapshotId, upload, lastHead } = await newWorld();
    await journal.commit((tx) => {
      tx.deleteSnapshot(pauseSnapshotId);
      tx.edit(id).pauseSnapshotId = "";
    });
    await upload();
    expect(latestIn(await lastHead())).toMatchObject({
      manifest: { snapshot: { kind: SnapshotKind.DISK_ONLY } },
      parts: [{ type: CapsuleObjectType.DISK }],
    });
  });
});
