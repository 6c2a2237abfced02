import { mkdtemp, utimes, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { create } from "@bufbuild/protobuf";
import { expect, onTestFinished, test, vi } from "vitest";
import { systemClock } from "../core/clock.js";
import { newId } from "../core/ids.js";
import { SnapshotManifestSchema } from "../gen/barista/journal/v1/journal_pb.js";
import { ErrorReason, EventType, SnapshotKind } from "../gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../host/files.js";
import { Journal } from "../journal/journal.js";
import { openDatabase } from "../journal/schema.js";
import { directWriter } from "../journal/writer.js";
import { openSnapshots } from "../snapshots/index.js";
import { PageStore } from "../snapshots/pages/page-store.js";
import { scrub } from "./scrub.js";

async function setUp() {
  const dir = await mkdtemp(join(tmpdir(), "barista-scrub-"));
  onTestFinished(() => remove(dir));
  const db = openDatabase(":memory:");
  const journal = new Journal(db, directWriter(db), systemClock);
  const { snapshots, compactor } = openSnapshots(
    dir,
    new PageStore(join(dir, "pages")),
    systemClock,
  );
  const reported = new Set<string>();

  /** The file's time is always the same, as it is when a disk rots. */
  async function writeMemory(snapshotId: string, content: string) {
    const path = join(snapshots.folder(snapshotId, "memory"), "pages");
    await writeFile(path, content);
    await utimes(path, 1, 1);
  }

  async function add(kind = SnapshotKind.MEMORY_AND_DISK) {
    const snapshot = { snapshotId: newId(), instanceId: newId(), kind };
    const record = create(SnapshotManifestSchema, { snapshot, instance: { spec: {} } });
    if (kind === SnapshotKind.MEMORY_AND_DISK) {
      await snapshots.begin(snapshot.snapshotId, "memory");
      await writeMemory(snapshot.snapshotId, "sound");
      await snapshots.seal(record.snapshot, "memory");
      await snapshots.addChecksums(record.snapshot.snapshotId);
    }
    await journal.commit((tx) => tx.putSnapshot(record));
    return snapshot;
  }

  /** Scrubs, and returns every event so far. */
  async function run() {
    await scrub({ journal, snapshots, compactor }, new AbortController().signal, reported);
    return journal.read.eventsAfter(0n, "", 100);
  }
  return { journal, snapshots, add, writeMemory, run };
}

test("damage to a trusted file is reported once, and from then on a quick check finds it", async () => {
  const { snapshots, add, writeMemory, run } = await setUp();
  await Promise.all([add(), add(SnapshotKind.DISK_ONLY)]);
  const { snapshotId, instanceId } = await add();
  expect(await run()).toEqual([]);

  await writeMemory(snapshotId, "sOund");
  await snapshots.check(snapshotId, "memory", "quick");
  const message = expect.stringMatching(`^SNAPSHOT_INVALIDATED: .*${snapshotId}.*checksum`);
  expect(await run()).toMatchObject([{ type: EventType.DEGRADATION, instanceId, message }]);
  expect(await run()).toHaveLength(1);
  await expect(snapshots.check(snapshotId, "memory", "quick")).rejects.toMatchObject({
    reason: ErrorReason.SNAPSHOT_INVALIDATED,
  });
});

test("a snapshot that is deleted during the scrub is no damage, and one whose files are lost is", async () => {
  const { journal, snapshots, add, run } = await setUp();
  const [deleted, lost] = [await add(), await add()];
  await snapshots.remove(lost.snapshotId);
  vi.spyOn(snapshots, "check").mockImplementationOnce(async (...args) => {
    await snapshots.remove(deleted.snapshotId);
    await journal.commit((tx) => tx.deleteSnapshot(deleted.snapshotId));
    return snapshots.check(...args);
  });
  expect(await run()).toMatchObject([{ instanceId: lost.instanceId }]);
});
