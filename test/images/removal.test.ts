import { mkdirSync, readdirSync, rmdirSync } from "node:fs";
import { join } from "node:path";
import { ulid } from "ulid";
import { afterAll, afterEach, expect, test } from "vitest";
import { ErrorReason, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { Barista } from "../../src/sdk/index.js";
import { cliFor } from "../cli/cli.js";
import { DataDisk } from "../support/data-disk.js";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { editJournal } from "../support/journal.js";
import { livesOf, runSession } from "../support/session.js";
import { markedImage } from "./fixtures.js";
import { file, layeredImage } from "./layers.js";

const disk = await DataDisk.make();
afterAll(() => disk.close());
const node = await nodeForFile({ dataDir: join(disk.path, "data") });
const sdk = new Barista({ node: node.socket });
const { barista, json, attempt } = cliFor(node.socket);
const MIB = 1 << 20;

const stored = () => readdirSync(join(node.dataDir, "images"));
const digests = async () => (await sdk.images()).map(({ digest }) => digest);

afterEach(async () => {
  disk.empty();
  await node.destroyAll();
  await sdk.collectGarbage({ all: true });
  expect(stored()).toEqual([]);
});

test("images lists them, rmi takes names and digests, and gc takes what has no name", async () => {
  const { source, layout } = await markedImage();
  const old = (await sdk.pull(source)).digest;
  await markedImage({}, layout);
  const { digest } = await sdk.pull(source, { name: "app" });
  const names = ["docker.io/library/app:latest", source];
  const size_bytes = expect.any(Number);
  const listed = await json("images");
  expect(listed).toHaveLength(2);
  expect(listed).toContainEqual({ digest, names, size_bytes, instance_ids: [] });
  expect(await barista("images")).toMatch(new RegExp(`^${old.slice(7, 19)} .* KiB +0 +-$`, "m"));

  expect((await json("gc")).removed).toEqual({
    image_names: [],
    images: [{ digest: old, size_bytes }],
    compacted_snapshots: 0,
    snapshot_bytes: 0,
  });
  expect(await barista("rmi", "app")).toBe(`Removed the name ${names[0]}\nFreed 0 B`);
  expect(await digests()).toEqual([digest]);
  for (const target of [source, digest, `app@${digest}`, ` ${digest.slice(7, 19).toUpperCase()}`]) {
    await sdk.pull(source);
    const removed = { imageNames: [source], images: [{ digest }] };
    expect(await sdk.removeImage(target)).toMatchObject(removed);
    expect(stored()).toEqual([]);
  }
  expect((await attempt("rmi", "app")).stderr).toContain('There is no image "app"');
  await expect(sdk.removeImage("../images")).rejects.toThrow("is not an image");

  await sdk.pull(source);
  expect(await barista("gc", "--all")).toContain(`Removed the image ${digest}`);
});

test("an image stays while an instance or a snapshot needs it, or the journal cannot tell", async () => {
  const image = await busyboxImage();
  const id = await runSession(node, {}, { policy: { name: "keeper" } });
  const lives = await livesOf(node, id);
  const [{ digest, instanceIds }] = await sdk.images();
  expect(instanceIds).toEqual([id]);
  async function expectKept(why: string) {
    await expect(sdk.removeImage(digest)).rejects.toThrow(why);
    await sdk.collectGarbage({ all: true }).catch(({ message }) => expect(message).toContain(why));
    expect(await sdk.images()).toMatchObject([{ digest, names: [image] }]);
  }
  await expectKept("needed by instance keeper");
  await node.pause(id);
  await expectKept("needed by instance keeper");

  let record: unknown;
  const setRecord = "UPDATE instances SET record = ? WHERE id = ?";
  const stray = ulid();
  mkdirSync(join(node.dataDir, "instances", stray));
  await editJournal(node, (db) => {
    record = db.prepare("SELECT record FROM instances WHERE id = ?").pluck().get(id);
    db.prepare(setRecord).run(Buffer.alloc(40, 0xff), id);
  });
  await node.events("", ({ message }) => message.includes(stray));
  await expectKept(`knows nothing of the files of ${stray}`);
  rmdirSync(join(node.dataDir, "instances", stray));
  await expectKept(`record of ${id} is damaged`);
  await editJournal(node, (db) => db.prepare(setRecord).run(record, id));
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);

  const snapshotId = await node.snapshot(id);
  await node.destroy(id, { keepSnapshots: true });
  await expectKept(`the snapshots of the destroyed instance ${id}`);
  await node.deleteSnapshot(snapshotId);
  expect((await sdk.removeImage(image)).images).toMatchObject([{ digest }]);
});

test("a pull stops short of filling the disk, leaves nothing, and harms no instance", async () => {
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  await eventually(async () => (await sdk.diskUsage()).reservedBytes > 0n);
  const before = stored();
  const large = layeredImage({ layers: [[file("zeros", Buffer.alloc(64 * MIB))]] });

  await disk.fill(280 * MIB);
  await expect(sdk.pull(large)).rejects.toMatchObject({
    reason: ErrorReason.RESOURCES_EXHAUSTED,
    message: expect.stringContaining("256 MiB must stay free"),
  });
  expect(stored()).toEqual(before);
  expect((await node.get(id)).state).toBe(InstanceState.RUNNING);
  expect(await livesOf(node, id)).toEqual(lives);

  disk.empty();
  await sdk.pull(large);
  await node.destroy(id);
  await disk.fill(MIB);
  expect((await sdk.removeImage(large)).images[0].sizeBytes).toBeGreaterThan(64 * MIB);
});
