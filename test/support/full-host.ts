// What the tests of a host that fills up under a writing guest have in common.
import { spawnSync } from "node:child_process";
import { readFileSync, statfsSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { expect } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../../src/host/files.js";
import { run } from "../../src/host/programs.js";
import type { DataDisk } from "./data-disk.js";
import { imageOfDisk } from "./disks.js";
import { eventually } from "./driver.js";
import type { TestNode } from "./node.js";
import { livesOf } from "./session.js";

const FILE_BYTES = 4 << 20;

/**
 * Has the guest write files of 4 MiB, after a second, and note each write that succeeded in memory.
 * The guest makes each file from its own name, so that no two are alike.
 */
export async function startWriting(node: TestNode, id: string, count: number) {
  const script = `mkdir /files; head -c ${FILE_BYTES - 4} /dev/zero | tr '\\0' x >/dev/shm/body; sleep 1
    for n in $(seq 1000 ${999 + count}); do
      { printf $n && cat /dev/shm/body; } >/files/$n && echo $n >>/dev/shm/written
    done
    sync; : >/dev/shm/done`;
  await node.exec(id, ["sh", "-c", 'printf %s "$0" >/dev/shm/script', script]);
  await node.sh(id, "setsid sh /dev/shm/script </dev/null >/dev/null 2>&1 &");
}

/** Waits until the guest has used up what was left of the host's disk, and has had time to lose writes. */
export async function untilUsedUp(disk: DataDisk) {
  await eventually(() => statfsSync(disk.path).bavail * 4096 < 12 << 20);
  await setTimeout(1500);
}

/** Every write succeeds in the end, and is right on the disk itself, with no cache in between. */
export async function expectAllWritten(node: TestNode, id: string, count: number, lives: string[]) {
  if ((await node.get(id)).state === InstanceState.PAUSED) {
    await node.resume(id, { requireMemory: true });
  }
  await node.sh(id, "until [ -e /dev/shm/done ]; do sleep 0.2; done");
  const names = Array.from({ length: count }, (_, n) => String(1000 + n));
  expect(await node.sh(id, "cat /dev/shm/written")).toBe(names.join("\n"));
  expect(await livesOf(node, id)).toEqual(lives);

  await node.stop(id);
  const image = await imageOfDisk(node, id);
  // As at a mount, the journal is replayed. The rest must then need no repair.
  spawnSync("e2fsck", ["-p", "-E", "journal_only", image]);
  const check = spawnSync("e2fsck", ["-fn", image], { encoding: "utf8" });
  expect(check.status, check.stdout).toBe(0);
  const body = Buffer.alloc(FILE_BYTES - 4, "x");
  await run("debugfs", ["-R", `rdump /upper/files ${node.dir}`, image]);
  const isRight = (name: string) =>
    readFileSync(`${node.dir}/files/${name}`).equals(Buffer.concat([Buffer.from(name), body]));
  expect(names.filter((name) => !isRight(name))).toEqual([]);
  await remove(`${node.dir}/files`);
}
