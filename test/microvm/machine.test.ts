import { createSocket } from "node:dgram";
import {
  readdirSync,
  readFileSync,
  readlinkSync,
  renameSync,
  statSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { expect, onTestFinished, test } from "vitest";
import { EventType } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { run } from "../../src/host/programs.js";
import { nodeForFile } from "../support/fixtures.js";
import { runDirOf } from "../support/host.js";
import { livesOf, runSession, SESSION } from "../support/session.js";

const DUTIES_DELAY_MS = 3000;

const node = await nodeForFile({ runtimes: ["microvm"] });
const hooks = { postRestoreCmd: ["sh", "-c", "date +%s >/tmp/clock"] };
const id = await runSession(node, { hooks, resources: { ...SESSION.resources, vcpu: 2 } });
const lives = await livesOf(node, id);

test("the guest has a kernel of its own, and the node says that it is emulated", async () => {
  const [runtime] = (await node.api.getNodeInfo({})).runtimes;
  expect(runtime.healthDetail).toContain(`with Linux ${await node.sh(id, "uname -r")}, emulated`);
  expect(runtime.capabilities).toMatchObject({ hardwareIsolation: false, lazyRestore: true });
});

test("QEMU runs from its bundle, with no privileges, under seccomp, and sees only its own files", async () => {
  const qemu = `/proc/${readFileSync(`${runDirOf(id)}/sandbox.pid`, "utf8").trim()}`;
  for (const thread of readdirSync(`${qemu}/task`)) {
    // A thread that did some I/O may have ended.
    const status = await run("cat", [`${qemu}/task/${thread}/status`]).catch(() => undefined);
    if (status === undefined) continue;
    expect(status).toMatch(/^Uid:(\s+[1-9]\d{9}){4}$/m);
    expect(status).toMatch(/^Groups:\s*$/m);
    expect(status).toMatch(/^CapPrm:\s+0+$/m);
    expect(status).toMatch(/^NoNewPrivs:\s+1\nSeccomp:\s+2$/m);
  }
  expect(readdirSync(`${qemu}/root`).sort()).toEqual(["bundle", "dev", "image", "memory"]);
  for (const name of ["net", "ipc", "mnt"]) {
    expect(readlinkSync(`${qemu}/ns/${name}`)).not.toBe(readlinkSync(`/proc/self/ns/${name}`));
  }
  const { size } = statSync(`${qemu}/root/memory`);
  expect(readFileSync(`${qemu}/limits`, "utf8")).toMatch(new RegExp(`file size +${size} +${size}`));

  const [{ version }] = (await node.api.getNodeInfo({})).runtimes;
  const bundle = join(node.dataDir, "bundles", version);
  expect(statSync(`${qemu}/root/bundle`).ino).toBe(statSync(bundle).ino);
  expect(Object.keys(JSON.parse(readFileSync(`${bundle}/bundle.json`, "utf8")).hashes)).toEqual(
    expect.arrayContaining(["qemu/qemu", "vmlinuz", "initramfs/init", "machine.json"]),
  );
});

test("a resume maps the paused file itself, and credits entropy and steps the clock before the hook", async () => {
  const { snapshotId } = await node.pause(id);
  const { ino } = statSync(join(node.dataDir, "snapshots", snapshotId, "memory/memory.img"));
  await setTimeout(4000);
  const resumedAt = Math.floor(Date.now() / 1000);
  const resume = await node.resume(id, { requireMemory: true });
  expect(statSync(join(node.dataDir, "instances", id, "memory.img")).ino).toBe(ino);

  const { message } = (await node.eventsOf(resume)).find(({ type }) => type === EventType.RESTORED);
  expect(message).toMatch(/entropy_credited=true .*clock_stepped=true/);
  expect(Number(/clock_drift_ms=(\S+)/.exec(message)[1])).toBeLessThan(-3000);
  expect(Number(await node.sh(id, "cat /tmp/clock"))).toBeGreaterThanOrEqual(resumedAt);
  expect([resume.degraded, await livesOf(node, id)]).toEqual(["", lives]);
});

test("a restored workload does not run before its clock is stepped, however late that is", async () => {
  const watcher = "until [ -e /tmp/enough ]; do date +%s; done";
  await node.sh(id, `(${watcher}) >/tmp/readings 2>&1 & until [ -s /tmp/readings ]; do :; done`);
  await node.pause(id);
  const pausedAt = Date.now() / 1000;
  await setTimeout(DUTIES_DELAY_MS);
  const preload = fileURLToPath(new URL("delay-duties.mjs", import.meta.url));
  const env = { DUTIES_DELAY_MS: String(DUTIES_DELAY_MS) };
  await node.restart("SIGTERM", { ...node.settings, env, execArgv: ["--import", preload] });
  const resume = await node.resume(id, { requireMemory: true });
  await node.restart();

  const readings = (await node.sh(id, ": >/tmp/enough; cat /tmp/readings")).split("\n");
  const times = readings.map(Number);
  // The guest's clock went on from the pause until the step, and no reading is from that time.
  expect(times.filter((time) => time > pausedAt + 1 && time < pausedAt + 5)).toEqual([]);
  expect(times.at(-1)).toBeGreaterThan(pausedAt + 5);
  const { message } = (await node.eventsOf(resume)).find(({ type }) => type === EventType.RESTORED);
  expect(message).toContain("workload_held=true");
});

test("memory that was saved on KVM stays paused while the node emulates", async () => {
  const [{ version }] = (await node.api.getNodeInfo({})).runtimes;
  const traits = join(node.dataDir, "bundles", version, "machine.json");
  await node.pause(id);
  renameSync(traits, `${traits}.true`);
  writeFileSync(traits, JSON.stringify({ format: 1, accelerator: "kvm" }));
  await expect(node.resume(id)).rejects.toThrow(/saved on KVM.*The memory is kept/);
  renameSync(`${traits}.true`, traits);
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
});

test("a checkpoint is the frozen memory byte for byte, though packets rain on a busy guest", async () => {
  const preload = fileURLToPath(new URL("watch-freeze.mjs", import.meta.url));
  const watched = { env: { FREEZE_COPIES: node.dir }, execArgv: ["--import", preload] };
  await node.restart("SIGTERM", { ...node.settings, ...watched });
  // Each file is named by the sum of its content, so any mix of two moments shows.
  const churn = `mkdir /tmp/sums; cd /tmp/sums; until [ -e /tmp/calm ]; do
    head -c 262144 /dev/urandom >../new; mv ../new $(md5sum <../new | cut -c1-32)
    rm -f $(ls -t | tail -n +20); done; : >/tmp/calmed`;
  await node.sh(id, `(${churn}) >/dev/null 2>&1 & until [ -e /tmp/new ]; do sleep 0.1; done`);
  const { address } = (await node.get(id)).network;
  const socket = createSocket("udp4");
  const rain = setInterval(
    () => socket.send(Buffer.alloc(1400, Date.now()), 9, address, () => {}),
    2,
  );
  onTestFinished(() => void socket.close());
  const { snapshotId } = await node.checkpoint(id).finally(() => clearInterval(rain));

  const saved = join(node.dataDir, "snapshots", snapshotId, "memory/memory.img");
  const compare = (path: string) => run("cmp", [saved, path]);
  const expectSaved = () => Promise.all(["first", "last"].map((it) => compare(join(node.dir, it))));
  await expectSaved();
  await expect(compare(join(node.dataDir, "instances", id, "memory.img"))).rejects.toThrow();

  await node.stop(id, 0);
  await node.resumeSnapshot(snapshotId, { requireMemory: true });
  const calm = ": >/tmp/calm; until [ -e /tmp/calmed ]; do sleep 0.1; done";
  expect(await node.sh(id, `${calm}; cd /tmp/sums; md5sum *`)).toMatch(/^((\w{32}) +\2(\n|$))+$/);
  expect(await livesOf(node, id)).toEqual(lives);
  await expectSaved();
});

test("a kernel that patches its own code under another CPU goes on running", async () => {
  // Each change of this setting rewrites the scheduler, which the pipe keeps in use.
  const script = `taskset 2 sh -c 'dd if=/dev/zero bs=1 | cat >/dev/null' &
    taskset -p 1 $$ >/dev/null
    until pidof dd >/dev/null; do sleep 0.1; done
    for n in $(seq 40); do echo $((n % 2)) >/proc/sys/kernel/sched_schedstats; done
    killall dd; wait; echo $n`;
  expect(await node.sh(id, script)).toBe("40");
});

test("a paused instance's disk stands alone, without the cache in its memory", async () => {
  const lazy = "echo 0 >/proc/sys/vm/dirty_writeback_centisecs";
  const sum = await node.sh(id, `${lazy}; head -c 1000000 /dev/urandom | tee /work | md5sum`);
  await node.deleteSnapshot((await node.pause(id)).snapshotId);
  await node.resume(id);
  expect(await node.sh(id, "md5sum </work")).toBe(sum);
});
