import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, afterEach, beforeEach, expect, test } from "vitest";
import { findRunsc } from "../../src/runtimes/runsc/binary.js";
import { needsGuards } from "../../src/runtimes/runsc/legacy/guards.js";
import { Barista } from "../../src/sdk/index.js";
import { folderWith } from "../builds/context.js";
import { cliFor } from "../cli/cli.js";
import { megabytes } from "../support/bulk.js";
import { key } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { livesOf, runSession } from "../support/session.js";
import { HOLD, READ_HELD } from "./holder.js";

const node = await nodeForFile();
const barista = new Barista({ node: node.socket });
afterAll(() => barista.close());
const cli = cliFor(node.socket);
const isOld = needsGuards((await findRunsc()).release);
const WITH_MEMORY = { requireMemory: true };

const mountsOf = (readOnly: boolean, value = "data", path = "/data") => [
  { source: { case: "volume", value }, path, readOnly },
];
const runWriter = () => runSession(node, { mounts: mountsOf(false) });
const runReader = () => runSession(node, { mounts: mountsOf(true) });

beforeEach(() => barista.volumes.create("data", { sizeMib: 32 }));
afterEach(async () => {
  await node.destroyAll();
  for (const { name } of await barista.volumes.list()) await barista.volumes.remove(name);
});

test("a volume outlives its one writer, holds no more than its size, and is copied in and out", async () => {
  const folder = await folderWith(node.dir, { "in/a": "given" });
  await cli.barista("volume", "cp", join(folder, "in"), "data:/");
  const writer = await runWriter();
  const filling = "cat /data/in/a >/data/b; ln -s /etc/passwd /data/link; cat /dev/zero >/data/big";
  expect((await node.exec(writer, ["sh", "-c", filling])).stderr).toContain("No space left");
  await node.sh(writer, `rm /data/big; ${megabytes(40, "zero")} >/own`);

  const lives = await livesOf(node, writer);
  await node.pause(writer);
  await expect(runReader()).rejects.toThrow("one writer or many readers");
  await expect(barista.volumes.upload("data", folder)).rejects.toThrow("writes it");
  await expect(barista.volumes.remove("data")).rejects.toThrow("is mounted by");
  await node.restart("SIGKILL");
  await node.resume(writer, WITH_MEMORY);
  expect(await livesOf(node, writer)).toEqual(lives);
  await node.sh(writer, "echo ' and more' >>/data/b");
  await node.destroyAll();

  await cli.barista("volume", "cp", "data:/", join(folder, "out"));
  expect(await readFile(join(folder, "out/b"), "utf8")).toBe("given and more\n");
  expect(await cli.json("volume", "ls")).toMatchObject([{ name: "data", size_mib: 32 }]);
});

test("a paused reader keeps its memory and its view, whatever a writer does meanwhile", async () => {
  await barista.volumes.upload("data", `${await folderWith(node.dir, { "dir/a": "old\n" })}/.`);
  const reader = await runReader();
  const second = (await node.fork("", { source: reader })).instanceId;
  expect((await node.exec(reader, ["touch", "/data/b"])).stderr).toContain("Read-only");
  await node.sh(reader, `cd /data/dir; ${HOLD} <a &`);
  await expect(runWriter()).rejects.toThrow("reads it");
  const lives = await livesOf(node, reader);
  const snapshotId = await node.snapshot(reader);
  await Promise.all([node.pause(reader), node.stop(second)]);

  const writer = await runWriter();
  await node.sh(writer, "rm -r /data/dir; echo new >/data/dir");
  expect(await node.resume(reader, WITH_MEMORY)).toMatchObject({ degraded: "" });
  expect(await livesOf(node, reader)).toEqual(lives);
  expect(await node.sh(reader, `${READ_HELD}; cat /data/dir/a`)).toBe("old\nold");

  const rollBack = () => node.resumeSnapshot(snapshotId, { ...WITH_MEMORY, fromAnyState: true });
  await expect(rollBack()).rejects.toThrow("writes it");
  await node.sh(reader, "true");
  await node.destroy(writer);
  await node.start(second);
  expect((await rollBack()).degraded).toContain("/data/dir");
  for (const id of [reader, second]) expect(await node.sh(id, "cat /data/dir")).toBe("new");
  expect(await livesOf(node, reader)).toEqual(lives);
});

test("a rollback leaves the volume as it is, and restores memory whose files have gone from it", async () => {
  const writer = await runWriter();
  await node.sh(
    writer,
    "mkdir /data/dir; cd /data/dir; echo 1 >held; sleep 1000 <held >/dev/null 2>&1 &",
  );
  const lives = await livesOf(node, writer);
  const snapshotId = await node.snapshot(writer);
  await node.sh(
    writer,
    "killall sleep; cd /; rm -r /data/dir; echo later >/data/dir; touch /later",
  );
  const { degraded } = await node.resumeSnapshot(snapshotId, {
    ...WITH_MEMORY,
    fromAnyState: true,
  });
  expect(degraded).toContain('"/data/dir/held"');
  expect(await livesOf(node, writer)).toEqual(lives);
  expect(await node.sh(writer, "pidof sleep | wc -w; ls -A /data; ls /later 2>&1 | wc -w")).toMatch(
    /^1\ndir\n[2-9]$/,
  );
  expect(await node.sh(writer, "cat /data/dir")).toBe("later");
  // The process now holds a deleted file, which only a current gVisor can save.
  if (isOld) await node.sh(writer, "killall sleep");
  await node.pause(writer, WITH_MEMORY);
  await node.resume(writer, WITH_MEMORY);
  expect(await livesOf(node, writer)).toEqual(lives);
});

test("a writer's fork needs a volume of its own, and a template's fork can be given more", async () => {
  const writer = await runWriter();
  await node.sh(writer, "echo first >/data/whose");
  await expect(node.fork("", { source: writer })).rejects.toThrow("writes it");
  await barista.volumes.create("other", { sizeMib: 16 });
  await node.done(node.api.createTemplate({ name: "base", source: writer, ...key() }));
  const lives = await livesOf(node, writer);
  await node.destroy(writer);

  const mounts = [...mountsOf(false, "other"), ...mountsOf(true, "data", "/new/place")];
  const { instanceId } = await node.fork("base", { mounts, ...WITH_MEMORY });
  expect(await livesOf(node, instanceId)).toEqual(lives);
  expect(await node.sh(instanceId, "touch /data/own; ls /data; cat /new/place/whose")).toBe(
    "own\nfirst",
  );
});

test.each([
  [mountsOf(false, "missing"), 'no volume "missing"'],
  [mountsOf(false, "data", "relative"), "must be absolute"],
  [mountsOf(false, "data", "/proc/a"), "Nothing can be mounted"],
  [[...mountsOf(true), ...mountsOf(true, "data", "/data/in")], "lies in the mount"],
])("bad mounts are refused: %#", async (mounts, message) => {
  await expect(runSession(node, { mounts })).rejects.toThrow(message);
});
