import { mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { create, toBinary } from "@bufbuild/protobuf";
import Database from "better-sqlite3";
import { beforeEach, expect, onTestFinished, test } from "vitest";
import * as stored from "../gen/barista/journal/v1/journal_pb.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Queries } from "./queries.js";
import { MIGRATIONS, openDatabase } from "./schema.js";
import { referencesTo } from "./snapshot-references.js";

const { RUNNING, STARTING, FAILED, DESTROYED } = InstanceState;

let dir: string;
/** A journal of format 2. Its messages are today's, with fewer fields. */
let old: Database.Database;
beforeEach(() => {
  dir = mkdtempSync(join(tmpdir(), "barista-journal-"));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  old = new Database(join(dir, "journal.db"));
  old.exec(`PRAGMA synchronous = OFF; ${MIGRATIONS[0]} ${MIGRATIONS[1]} PRAGMA user_version = 2`);
});

function upgrade(): Queries {
  old.close();
  const db = openDatabase(join(dir, "journal.db"));
  onTestFinished(() => void db.close());
  return new Queries(db);
}

function addInstance(instanceId: string, { labels = {}, guestAddress = "", ...rest } = {}): void {
  const spec = { instanceId, labels, process: { env: { KEY: `secret of ${instanceId}` } } };
  const record = create(stored.InstanceRecordSchema, {
    instance: { spec, state: RUNNING, runtime: "runsc", resources: { memMib: 64n }, ...rest },
    bootstrap: { token: `token of ${instanceId}` },
    address: "10.0.0.4",
    guestAddress,
  });
  const sql = "INSERT INTO instances (id, state, has_openings, record) VALUES (?, ?, 0, ?)";
  old
    .prepare(sql)
    .run(instanceId, record.instance.state, toBinary(stored.InstanceRecordSchema, record));
}

const addSandbox = (id: string) =>
  addInstance(id, { labels: { "e2b.sandbox": id.toLowerCase() }, policy: { keepSnapshots: true } });

function addSnapshot(snapshotId: string, instanceId: string, name = ""): void {
  const record = create(stored.SnapshotManifestSchema, {
    snapshot: { snapshotId, instanceId, name },
  });
  const bytes = toBinary(stored.SnapshotManifestSchema, record);
  old.prepare("INSERT INTO snapshots VALUES (?, ?, ?)").run(snapshotId, instanceId, bytes);
}

function addOperation(opId: string, kind: string, instanceId: string, given = {}): void {
  const { key = null, finishedMs = null, ...rest } = given;
  const init = { operation: { opId, kind, instanceId }, notes: {}, ...rest };
  const bytes = toBinary(stored.OperationRecordSchema, create(stored.OperationRecordSchema, init));
  old
    .prepare("INSERT INTO operations VALUES (?, ?, ?, ?, ?)")
    .run(opId, key, instanceId, finishedMs, bytes);
}

test("each snapshot gets a manifest with all that it took from its instance, and stays listed", () => {
  addInstance("A");
  addInstance("FORK", { guestAddress: "10.0.0.9" });
  addSnapshot("S1", "A", "good");
  addSnapshot("S2", "FORK");
  const read = upgrade();
  expect(read.snapshots()).toMatchObject([
    {
      snapshot: { snapshotId: "S1", name: "good" },
      instance: {
        spec: read.instance("A").instance.spec,
        runtime: "runsc",
        resources: { memMib: 64n },
      },
      bootstrap: { token: "token of A" },
      guestAddress: "10.0.0.4",
    },
    { snapshot: { snapshotId: "S2" }, guestAddress: "10.0.0.9" },
  ]);
  expect(read.instance("A")).toMatchObject({ address: "10.0.0.4", guestAddress: "10.0.0.4" });
});

test("the newest of E2B's snapshots of a name becomes a template, and a user's lookalike does not", () => {
  addSandbox("A");
  addInstance("B");
  addSnapshot("S1", "A", "e2b-my-base-00000000");
  addSnapshot("S2", "A", "e2b-my-base-0123abcd");
  addSnapshot("S3", "B", "e2b-mine-0123abcd");
  const read = upgrade();
  expect(read.templates()).toMatchObject([
    { name: "my-base", snapshotId: "S2", labels: { "e2b.snapshot": "true" } },
  ]);
  expect(["S1", "S2", "S3"].map((id) => referencesTo(read, id))).toEqual([
    ["list"],
    ["template my-base"],
    ["list"],
  ]);
  expect(read.instance("A").instance.policy.keepSnapshots).toBe(false);
});

test("one of E2B's snapshots that is being deleted becomes no template", () => {
  addSandbox("A");
  addSnapshot("S1", "A", "e2b-base-0123abcd");
  addOperation("OP", "delete_snapshot", "A", { notes: { snapshotId: "S1" } });
  const read = upgrade();
  expect([read.templates(), referencesTo(read, "S1")]).toEqual([[], ["list"]]);
});

test("a destroyed instance's secrets stay only in the manifests that need them", () => {
  addInstance("KEPT", { state: DESTROYED });
  addInstance("GONE", { state: DESTROYED });
  addSnapshot("S1", "KEPT");
  const read = upgrade();
  const { bootstrap, address, instance } = read.instance("KEPT");
  expect([bootstrap, address, instance.spec.process.env]).toEqual([undefined, "", {}]);
  expect(read.findSnapshot("S1").instance.spec.process.env).toEqual({ KEY: "secret of KEPT" });
  const files = readdirSync(dir).map((name) => readFileSync(join(dir, name), "latin1"));
  expect(files.join("").match(/(secret|token) of [A-Z]{4}/g)).toEqual([
    "secret of KEPT",
    "token of KEPT",
  ]);
});

test("a FAILED instance says why", () => {
  addInstance("A", { state: FAILED, failedOpId: "OP" });
  addOperation("OP", "start", "A", { finishedMs: 1, failure: { message: "No such command." } });
  expect(upgrade().instance("A").instance.failure.message).toBe("No such command.");
});

test("an open fork refers to its snapshot, whether that was named, has been taken or is being taken", () => {
  const addFork = (
    id: string,
    parentInstanceId: string,
    sourceSnapshotId: string,
    snapshotId: string,
  ) => {
    addInstance(id, { state: STARTING, lineage: { parentInstanceId, sourceSnapshotId } });
    addOperation(`OP-${id}`, "fork", id, { notes: { snapshotId } });
  };
  addInstance("A");
  addSnapshot("S1", "A");
  addFork("NAMED", "A", "S1", "");
  addFork("TAKEN", "A", "", "S2");
  const notes = { captured: { snapshotId: "S2", instanceId: "A" } };
  addOperation("C2", "capture_for_fork", "A", {
    key: "the capture for OP-TAKEN",
    finishedMs: 1,
    notes,
  });
  addFork("TAKING", "A", "PAUSE", "S3");
  addOperation("C3", "capture_for_fork", "A", { key: "the capture for OP-TAKING" });

  const read = upgrade();
  expect(["S1", "S2", "S3"].map((id) => referencesTo(read, id))).toEqual([
    ["list", "operation OP-NAMED"],
    ["operation OP-TAKEN"],
    ["operation OP-TAKING"],
  ]);
  expect(read.findSnapshot("S2").bootstrap.token).toBe("token of A");
  expect(["OP-NAMED", "OP-TAKING"].map((id) => read.operation(id).notes.capture)).toMatchObject([
    undefined,
    { instanceId: "A", snapshotId: "S3", pauseSnapshotId: "PAUSE" },
  ]);
  expect(read.operation("C3").operation.kind).toBe("capture");
});

test("a damaged row is left as it is and reported, and stops no other", () => {
  for (const id of ["BAD", "GOOD"]) {
    addInstance(id);
    addSnapshot(`OF-${id}`, id);
  }
  addSnapshot("TORN", "GOOD");
  old.exec("UPDATE instances SET record = x'ff' WHERE id = 'BAD'");
  old.exec("UPDATE snapshots SET record = x'ff' WHERE id = 'TORN'");
  const read = upgrade();
  expect([...read.scanManifests()]).toMatchObject([{ snapshot: { snapshotId: "OF-GOOD" } }]);
  expect(read.instances([RUNNING])).toHaveLength(1);
  expect([...read.damagedRows.keys()].sort()).toEqual(["BAD", "OF-BAD", "TORN"]);
  expect(read.withoutSnapshot(["OF-BAD", "TORN"])).toEqual([]);
});

test("a journal of format 1 is brought all the way", () => {
  addInstance("A");
  addSnapshot("S1", "A");
  old.exec(
    "DROP INDEX instances_by_alarm; ALTER TABLE instances DROP COLUMN wake_ms; PRAGMA user_version = 1",
  );
  const read = upgrade();
  expect([read.snapshots("A").length, read.instancesWithTimes()]).toEqual([1, []]);
});
