import {
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  truncateSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { afterEach, expect, test } from "vitest";
import {
  ErrorReason,
  InstanceState,
  SnapshotOrigin,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { eventually, key, refusal } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { heldFor } from "../support/host.js";
import { editJournal } from "../support/journal.js";
import { hasChecksums } from "../support/rot.js";
import { livesOf, runSession } from "../support/session.js";

const node = await nodeForFile();
afterEach(() => node.destroyAll());

const NEW_LIFE = expect.any(String);

function flipBit(path: string) {
  const bytes = readFileSync(path);
  bytes[bytes.length >> 1] ^= 1;
  writeFileSync(path, bytes);
}

async function pausedSession() {
  const id = await runSession(node);
  const [life] = await livesOf(node, id);
  const { snapshotId } = await node.pause(id);
  await eventually(() => hasChecksums(node, snapshotId));
  return { id, life, snapshotId, folder: join(node.dataDir, "snapshots", snapshotId, "memory") };
}

test.each([
  ["is cut short", (folder: string) => truncateSync(join(folder, "pages.img"), 4096)],
  ["has a flipped bit", (folder: string) => flipBit(join(folder, "pages.img"))],
  ["lacks a file", (folder: string) => rmSync(join(folder, "checkpoint.img"))],
  ["has a ruined manifest", (folder: string) => writeFileSync(join(folder, "manifest.json"), "{")],
])("an image that %s costs the memory, and not the disk", async (_, damage) => {
  const { id, life, snapshotId, folder } = await pausedSession();
  damage(folder);

  const target = { case: "instanceId", value: id } as const;
  const strict = await node.settle(
    node.api.resumeInstance({ target, requireMemory: true, ...key() }),
  );
  expect(strict.error).toMatchObject({
    reason: ErrorReason.SNAPSHOT_INVALIDATED,
    message: expect.stringMatching(
      /is damaged.*Without requiring memory, the workload boots afresh/,
    ),
  });
  expect((await node.get(id)).state).toBe(InstanceState.PAUSED);
  expect(heldFor(id)).toEqual([]);

  expect((await node.resume(id)).degraded).toMatch(/^SNAPSHOT_INVALIDATED: .*cold boot/);
  expect(await livesOf(node, id)).toEqual([life, NEW_LIFE]);
  expect(await node.snapshots(id)).toMatchObject([{ snapshotId, origin: SnapshotOrigin.REFUSED }]);
  expect((await node.destroy(id)).degraded).toBe("");
  expect(readdirSync(join(node.dataDir, "snapshots"))).toEqual([]);
});

test.each([
  ["before the memory is marked", "disk"],
  ["after the memory is marked", "runsc"],
])(
  "a resume that fails for a passing reason %s leaves the instance PAUSED, to be tried again",
  async (_, missing) => {
    const { id, life } = await pausedSession();
    const [{ runtimeBundleRef }] = await node.snapshots(id);
    const path =
      missing === "disk"
        ? join(node.dataDir, "instances", id, "disk.img")
        : join(node.dataDir, "bundles", runtimeBundleRef, "runsc", "runsc");
    renameSync(path, `${path}.away`);
    // A spare launcher has started its runsc already, and a new node has none.
    if (missing === "runsc") await node.restart();
    await expect(node.resume(id)).rejects.toThrow(/The memory is kept, so try again/);
    expect((await node.get(id)).state).toBe(InstanceState.PAUSED);
    expect(heldFor(id)).toEqual([]);

    renameSync(`${path}.away`, path);
    await node.resume(id, { requireMemory: true });
    expect(await livesOf(node, id)).toEqual([life]);
  },
);

test("a corrupt row is an error for its own instance, whose files are left alone", async () => {
  const [harmed, other] = [await pausedSession(), await pausedSession()];
  let original: unknown;
  const setRecord = "UPDATE instances SET record = ? WHERE id = ?";
  await editJournal(node, (db) => {
    original = db.prepare("SELECT record FROM instances WHERE id = ?").pluck().get(harmed.id);
    db.prepare(setRecord).run(Buffer.alloc(40, 0xff), harmed.id);
  });

  expect((await refusal(node.get(harmed.id))).message).toMatch(/damaged/);
  await node.resume(other.id, { requireMemory: true });
  expect(await livesOf(node, other.id)).toEqual([other.life]);

  await editJournal(node, (db) => db.prepare(setRecord).run(original, harmed.id));
  await node.resume(harmed.id, { requireMemory: true });
  expect(await livesOf(node, harmed.id)).toEqual([harmed.life]);
});

test("a node whose journal is missing refuses to start, and sweeps nothing away", async () => {
  const { id, life } = await pausedSession();
  const journal = join(node.dataDir, "journal.db");
  await node.kill();
  renameSync(journal, `${journal}.away`);
  await expect(node.launch()).rejects.toThrow(/journal.db is missing.*Restore the journal/);

  renameSync(`${journal}.away`, journal);
  await node.launch();
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual([life]);
});
