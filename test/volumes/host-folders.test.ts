import { existsSync, readdirSync, readFileSync } from "node:fs";
import { mkdir, rename, rm, symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterEach, expect, onTestFinished, test } from "vitest";
import { OFFERED_MOUNTS } from "../../src/core/guest-layout.js";
import { run } from "../../src/host/programs.js";
import { folderWith } from "../builds/context.js";
import { nodeForFile } from "../support/fixtures.js";
import { read, runDirOf } from "../support/host.js";
import { livesOf, runSession } from "../support/session.js";
import { HOLD, READ_HELD } from "./holder.js";

const node = await nodeForFile();
afterEach(() => node.destroyAll());
const WITH_MEMORY = { requireMemory: true };
const mountOf = (value: string, path: string, readOnly = false) => ({
  source: { case: "hostPath", value },
  path,
  readOnly,
});

test("both sides see each other's changes, and no link or device leads out", async () => {
  const outside = await folderWith(node.dir, { secret: "the host's" });
  const [shared, fixed] = [await folderWith(node.dir, {}), await folderWith(node.dir, { a: "" })];
  await symlink(outside, join(shared, "absolute"));
  await symlink(`../${outside.split("/").at(-1)}`, join(shared, "relative"));
  await run("mknod", [join(shared, "disk"), "b", "7", "0"]);
  const mounts = [mountOf(shared, "/shared"), mountOf(fixed, "/fixed", true)];
  const id = await runSession(node, { mounts });

  for (const text of ["one", "other"]) {
    await writeFile(join(shared, "in"), text);
    await node.sh(id, "cp /shared/in /shared/out");
    expect(readFileSync(join(shared, "out"), "utf8")).toBe(text);
  }
  for (const line of [
    "cat /shared/absolute/secret",
    "cat /shared/relative/secret",
    "head -c1 /shared/disk",
    "mknod /shared/made c 1 1",
    "mount -o remount,rw /fixed; rm /fixed/a",
  ])
    expect((await node.exec(id, ["sh", "-c", line])).code, line).not.toBe(0);
  expect([existsSync(join(fixed, "a")), existsSync(join(shared, "made"))]).toEqual([true, false]);
  const holder = read(`${runDirOf(id)}/holder.pid`).trim();
  const flags = read(`/proc/${holder}/mountinfo`).match(/(?<=\/mounts\/\d )\S+/g);
  expect(flags).toEqual(Array(2).fill(expect.stringContaining("nosuid,nodev")));
});

test("files that go, change their kind or shrink during a pause never cost the memory", async () => {
  const files = { "dir/gone": "1", "cwd/a": "", swapped: "1", shrunk: "123456", same: "same\n" };
  const shared = await folderWith(node.dir, files);
  const id = await runSession(node, { mounts: [mountOf(shared, "/shared")] });
  await node.sh(
    id,
    `cd /shared/cwd; cp /bin/busybox ../sleep; ../sleep 1000 >/dev/null 2>&1 &
    ${HOLD} <../same 3<../dir/gone 4>>../swapped 5<../shrunk &
    until [ "$(pidof sleep)" ]; do :; done`,
  );
  const lives = await livesOf(node, id);
  await node.pause(id, WITH_MEMORY);
  for (const name of ["dir", "cwd", "swapped", "sleep"])
    await rm(join(shared, name), { recursive: true });
  await mkdir(join(shared, "swapped"));
  await writeFile(join(shared, "shrunk"), "");

  expect((await node.resume(id, WITH_MEMORY)).degraded).toMatch(/processes hold "\/shared\//);
  expect(await livesOf(node, id)).toEqual(lives);
  expect(readdirSync(shared).sort()).toEqual(["same", "shrunk", "swapped"]);
  expect(await node.sh(id, `ls -p /shared; ${READ_HELD}`)).toBe("same\nshrunk\nswapped/\nsame");
});

test("a fork and a rollback share the folder, and one that has become a link is not followed", async () => {
  const [shared, outside] = [
    await folderWith(node.dir, {}),
    await folderWith(node.dir, { secret: "" }),
  ];
  const id = await runSession(node, { mounts: [mountOf(shared, "/shared")] });
  const lives = await livesOf(node, id);
  const snapshotId = await node.snapshot(id);
  const fork = (await node.fork(snapshotId, WITH_MEMORY)).instanceId;
  await node.sh(fork, "touch /shared/from-fork");
  await node.resumeSnapshot(snapshotId, { ...WITH_MEMORY, fromAnyState: true });
  expect(await node.sh(id, "ls /shared")).toBe("from-fork");

  await node.sh(id, "sleep 1000 >>/shared/log 2>&1 &");
  await node.pause(id);
  await rename(shared, `${shared}.away`);
  await symlink(outside, shared);
  expect((await node.resume(id, WITH_MEMORY)).degraded).toContain("is empty, and keeps nothing");
  expect(await livesOf(node, id)).toEqual(lives);
  expect(await node.sh(id, "ls /shared")).toBe("");
  await node.stop(id);
  await expect(node.start(id)).rejects.toThrow("Put it back");
});

test("a folder that the host has made read-only stays so, and no guest writes to the run folder", async () => {
  const fixed = await folderWith(node.dir, {});
  await run("mount", ["--bind", "-o", "ro", fixed, fixed]);
  onTestFinished(async () => void (await run("umount", ["--lazy", fixed])));
  const [mounted, plain] = [
    await runSession(node, { mounts: [mountOf(fixed, "/fixed")] }),
    await runSession(node),
  ];
  for (const [id, folder] of [
    [mounted, "/fixed"],
    [plain, OFFERED_MOUNTS],
  ])
    expect((await node.exec(id, ["touch", `${folder}/a`])).stderr).toContain("Read-only");
});

test("forks that all hold a file which has gone are restored side by side", async () => {
  const shared = await folderWith(node.dir, { held: "" });
  const id = await runSession(node, { mounts: [mountOf(shared, "/shared")] });
  await node.sh(id, "sleep 1000 </shared/held >/dev/null 2>&1 &");
  const snapshotId = await node.snapshot(id);
  await rm(join(shared, "held"));
  const forks = await Promise.all([1, 2, 3].map(() => node.fork(snapshotId, WITH_MEMORY)));
  for (const { degraded } of forks) expect(degraded).toContain("/shared/held");
  expect(readdirSync(shared)).toEqual([]);
});

test("memory is restored although a held file has gone from a folder that is read-only on the host", async () => {
  const [real, view] = [await folderWith(node.dir, { held: "" }), await folderWith(node.dir, {})];
  await run("mount", ["--bind", "-o", "ro", real, view]);
  onTestFinished(async () => void (await run("umount", ["--lazy", view])));
  const id = await runSession(node, { mounts: [mountOf(view, "/view")] });
  await node.sh(id, "sleep 1000 </view/held >/dev/null 2>&1 &");
  await node.pause(id);
  await rm(join(real, "held"));
  expect((await node.resume(id, WITH_MEMORY)).degraded).toContain("/view/held");
  expect(readdirSync(real)).toEqual([]);
});
