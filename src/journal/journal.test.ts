import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { create, toBinary } from "@bufbuild/protobuf";
import { expect, onTestFinished, test } from "vitest";
import { systemClock } from "../core/clock.js";
import { SnapshotManifestSchema } from "../gen/barista/journal/v1/journal_pb.js";
import { Journal } from "./journal.js";
import { openDatabase } from "./schema.js";
import { directWriter } from "./writer.js";

test("a rehearsal does not see a commit that lands in the middle of it", () => {
  const dir = mkdtempSync(join(tmpdir(), "barista-journal-"));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  const [reading, writing] = [1, 2].map(() => openDatabase(join(dir, "journal.db")));
  const journal = new Journal(reading, directWriter(writing), systemClock);

  const seen = journal.rehearse(({ read }) => {
    const before = read.setting("colour");
    writing.exec("INSERT INTO settings VALUES ('colour', 'red')");
    return [before, read.setting("colour")];
  });
  expect(seen).toEqual([undefined, undefined]);
  expect(journal.read.setting("colour")).toBe("red");
});

test.each([0, 128, 300])("a scan of %i snapshots gives each intact one once, in order", (count) => {
  const db = openDatabase(":memory:");
  const { read } = new Journal(db, directWriter(db), systemClock);
  const ids = Array.from({ length: count }, (_, n) => String(1000 + n));
  // It is the last of the rows that are read at once.
  const isDamaged = (id: string) => id === "1127";
  for (const snapshotId of ids) {
    const manifest = create(SnapshotManifestSchema, {
      snapshot: { snapshotId },
      instance: { spec: {} },
    });
    const bytes = isDamaged(snapshotId)
      ? Buffer.of(255)
      : toBinary(SnapshotManifestSchema, manifest);
    db.prepare("INSERT INTO snapshots VALUES (?, '', ?, 'default')").run(snapshotId, bytes);
  }
  const found = Array.from(read.scanManifests(), ({ snapshot }) => snapshot.snapshotId);
  expect(found).toEqual(ids.filter((id) => !isDamaged(id)));
  expect(read.damagedLiveIds()).toEqual(ids.filter(isDamaged));
});
