import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { DataDisk } from "../support/data-disk.js";
import { nodeForTest } from "../support/fixtures.js";
import { livesOf, runSession } from "../support/session.js";

test("on a nearly full disk a microVM is paused and resumed, and no copy of its memory is begun", async () => {
  const disk = await DataDisk.make();
  onTestFinished(() => disk.close());
  const node = await nodeForTest({ dataDir: join(disk.path, "data"), runtimes: ["microvm"] });
  const id = await runSession(node, { resources: { memMib: 512n, diskMib: 64n } });
  const lives = await livesOf(node, id);
  await node.pause(id);
  await node.resume(id);
  await disk.fill(400 << 20);
  await expect(node.checkpoint(id)).rejects.toThrow("short of room for the snapshot");

  await node.pause(id);
  const sharing = await node.snapshot(id);
  await expect(node.resume(id)).rejects.toThrow("short of room for the machine's memory");
  await node.deleteSnapshot(sharing);
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
});
