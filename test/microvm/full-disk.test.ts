import { spawnSync } from "node:child_process";
import { existsSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { afterAll, afterEach, expect, test } from "vitest";
import { WAITING_FILE } from "../../src/disks/control-files.js";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { run } from "../../src/host/programs.js";
import { DataDisk } from "../support/data-disk.js";
import { imageOfDisk } from "../support/disks.js";
import { eventually } from "../support/driver.js";
import { IS_FULL } from "../support/extent.js";
import { nodeForFile } from "../support/fixtures.js";
import { expectAllWritten, startWriting, untilUsedUp } from "../support/full-host.js";
import { runDirOf } from "../support/host.js";
import { livesOf, runSession, SESSION } from "../support/session.js";

const disk = await DataDisk.make();
afterAll(() => disk.close());
const node = await nodeForFile({ dataDir: join(disk.path, "data"), runtimes: ["microvm"] });
afterEach(() => disk.empty());

// A boot is costly, so the tests share a machine.
const notePid = ["sh", "-c", 'echo $$ >/dev/shm/workload; exec "$@"', "sh"];
const id = await runSession(node, {
  process: { ...SESSION.process, startCmd: [...notePid, ...SESSION.process.startCmd] },
  resources: { memMib: 512n, diskMib: 512n },
});
const lives = await livesOf(node, id);

test("on a nearly full disk a microVM is paused and resumed, and no copy of its memory is begun", async () => {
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

test("a microVM that writes while the host is full loses nothing, with no node and through a pause", async () => {
  const count = IS_FULL ? 100 : 25;
  await startWriting(node, id, count);
  await node.kill("SIGKILL");
  await disk.fill(16 << 20);
  await untilUsedUp(disk);
  await node.launch();
  await node.untilState(id, InstanceState.PAUSED);
  disk.empty();
  await expectAllWritten(node, id, count, lives);
});

/** More than is left free, even once the node has given up its whole reserve. */
const CACHED_MIB = 160;
const NO_ROOM = /no room for the guest's last writes.*"barista stop"/;

/** Leaves a file in the guest's cache alone, and the host a little short of pausing the instance. */
async function cacheMoreThanFits(name: string) {
  if ((await node.get(id)).state === InstanceState.STOPPED) await node.start(id);
  await node.sh(
    id,
    `set -e; rm -rf /files /cached-*; sync; cd /proc/sys/vm
    echo 0 >dirty_writeback_centisecs; echo 90 >dirty_ratio; echo 80 >dirty_background_ratio
    head -c ${1 << 20} /dev/zero | tr '\\0' x >/dev/shm/mib
    cat $(yes /dev/shm/mib | head -n ${CACHED_MIB}) >/cached-${name}`,
  );
  await disk.fill(24 << 20);
}

async function expectOnDisk(name: string) {
  const image = await imageOfDisk(node, id);
  const copy = join(node.dir, name);
  spawnSync("e2fsck", ["-p", "-E", "journal_only", image]);
  await run("debugfs", ["-R", `dump /upper/cached-${name} ${copy}`, image]);
  const found = readFileSync(copy);
  rmSync(copy);
  expect(found.length).toBe(CACHED_MIB << 20);
  expect(found.equals(Buffer.alloc(found.length, "x"))).toBe(true);
}

test("with no room for the guest's cache, the node's own stop and a user's fail, and a later one keeps it", async () => {
  await cacheMoreThanFits("stop");
  // The command may be cut off by the stop that it causes.
  await node.exec(id, ["sh", "-c", "kill $(cat /dev/shm/workload)"]).catch(() => {});
  const { failedOpId } = await node.untilState(id, InstanceState.FAILED);
  const events = await node.events(id, (it) => it.opId === failedOpId && it.message === "failed");
  expect(events.map(({ message }) => message)).toContainEqual(expect.stringMatching(NO_ROOM));
  await expect(node.stop(id)).rejects.toThrow(NO_ROOM);

  disk.empty();
  await node.stop(id);
  await expectOnDisk("stop");
});

test("so does a disk-only pause, and neither a resume nor a start drops the cache", async () => {
  await cacheMoreThanFits("pause");
  await expect(node.pause(id, { keepMemory: false })).rejects.toThrow(NO_ROOM);
  expect(await node.snapshots(id)).toEqual([]);

  disk.empty();
  await expect(node.resume(id)).rejects.toThrow("it is FAILED");
  await node.start(id);
  // The pause had ended the workload, so the start has finished the release and booted afresh.
  await node.stop(id, 0);
  await expectOnDisk("pause");
});

if (IS_FULL)
  test("a stop outlasts a shortage that passes", async () => {
    await cacheMoreThanFits("passing");
    const makeRoom = async () => {
      await eventually(() => existsSync(join(runDirOf(id), WAITING_FILE)));
      await setTimeout(1000);
      disk.empty();
    };
    await Promise.all([node.stop(id), makeRoom()]);
    await expectOnDisk("passing");
  });
