import { readFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { beforeAll, expect, test } from "vitest";
import { InstanceState, WakeKind } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { isRunning, kill } from "../../src/host/processes.js";
import { RunDir } from "../../src/runtimes/local/run-dir.js";
import { isInStandby } from "../../src/runtimes/local/standby.js";
import { siteAt } from "../gateway/web.js";
import { eventually } from "../support/driver.js";
import { pidsOf, runDirOf, untilTidied } from "../support/host.js";
import { busyboxImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";
import { livesOf, NOTING_HOOKS, runSession } from "../support/session.js";

const WITH_MEMORY = { requireMemory: true };
const { STANDBY, DISK } = WakeKind;

onEachRuntime(({ node, can, runtime }) => {
  let id: string;
  let lives: string[];
  beforeAll(async () => {
    await node.restart("SIGTERM", { ...node.settings, gateway: true });
    const policy = { standbySeconds: 3600, ports: [{ port: 8000 }] };
    id = await runSession(node, { hooks: NOTING_HOOKS }, { policy });
    lives = await livesOf(node, id);
  });

  const sandboxPid = () => Number(readFileSync(`${runDirOf(id)}/sandbox.pid`, "utf8"));

  async function killAnother() {
    const pid = Math.max(...pidsOf(id).filter((it) => it !== sandboxPid()));
    kill(pid);
    await eventually(async () => !(await isRunning(pid)));
  }

  /** The same process goes on, from where it was, and its count neither skips nor repeats. */
  async function expectWakesFrom(wakeKind: WakeKind) {
    expect(await node.resume(id, WITH_MEMORY)).toMatchObject({ wakeKind, degraded: "" });
    expect(await livesOf(node, id)).toEqual(lives);
  }

  if (!can.standby) {
    test("a pause says what it could not keep, and keeps no sandbox", async () => {
      const { degraded } = await node.pause(id);
      expect(degraded).toContain(can.memorySnapshot ? "has no standby" : "cannot keep memory");
      expect((await node.get(id)).standbyUntil).toBeUndefined();
      await untilTidied(id);
      const { wakeKind } = await node.resume(id);
      expect(wakeKind).toBe(can.memorySnapshot ? DISK : WakeKind.COLD_BOOT);
    });
    return;
  }

  test("a request thaws the very sandbox that was paused, between the usual hooks", async () => {
    await node.sh(id, "httpd -h / -p 8000");
    const pid = sandboxPid();
    for (let cycle = 1; cycle <= 2; cycle++) {
      expect((await node.pause(id)).degraded).toBe("");
      const paused = { state: InstanceState.PAUSED, standbyUntil: expect.anything() };
      expect(await node.get(id)).toMatchObject(paused);
      const { body } = await siteAt(node.gateway, `8000-${id}.localhost`).fetch("/hooks");
      expect([body, sandboxPid()]).toEqual(["pre pause\npost resume\n".repeat(cycle), pid]);
    }
    expect((await node.get(id)).standbyUntil).toBeUndefined();
    expect(await livesOf(node, id)).toEqual(lives);
  });

  test("its clock is right after a wake", async () => {
    await node.pause(id);
    await setTimeout(2000);
    const wokenAt = Math.floor(Date.now() / 1000);
    await expectWakesFrom(STANDBY);
    expect(Number(await node.sh(id, "date +%s"))).toBeGreaterThanOrEqual(wokenAt);
  });

  test("a fork of a standby goes on from the pause, and so does its parent", async () => {
    await node.pause(id);
    const { instanceId: fork } = await node.fork("", { sourceInstanceId: id, ...WITH_MEMORY });
    // A machine runs in its pause's own file, which the fork now shares.
    const isKept = runtime !== "microvm";
    expect(!!(await node.get(id)).standbyUntil).toBe(isKept);
    await expectWakesFrom(isKept ? STANDBY : DISK);
    expect(await livesOf(node, fork)).toEqual(lives);
    await node.destroy(fork);
  });

  test("a rollback ends the standby, and what it displaced is whole", async () => {
    const earlier = await node.snapshot(id);
    await node.sh(id, "echo later >/note");
    await node.pause(id);
    const { snapshotId: displaced, wakeKind } = await node.resumeSnapshot(earlier, WITH_MEMORY);
    expect([wakeKind, await node.sh(id, "cat /note || true")]).toEqual([DISK, ""]);
    await node.pause(id);
    await node.resumeSnapshot(displaced, WITH_MEMORY);
    expect([await node.sh(id, "cat /note"), await livesOf(node, id)]).toEqual(["later", lives]);
  });

  test.each([
    ["its sandbox is killed", async () => kill(sandboxPid())],
    ["another of its processes is killed", killAnother],
    ["the node is killed", () => node.restart("SIGKILL").then(() => untilTidied(id))],
    [
      "its time is cut short",
      () => node.update(id, { standbySeconds: 1 }).then(() => untilTidied(id)),
    ],
  ])("when %s, it wakes from disk and has lost nothing", async (_, lose) => {
    await node.update(id, { standbySeconds: 3600 });
    await node.pause(id);
    await eventually(() => isInStandby(new RunDir(runDirOf(id))));
    await lose();
    await expectWakesFrom(DISK);
  });

  test("a node that is told to stop leaves no frozen sandbox", async () => {
    await node.pause(id, { standbySeconds: 3600 });
    await node.kill();
    await untilTidied(id);
    await node.launch();
    await expectWakesFrom(DISK);
  });

  test("the node's default is for new instances that name none", async () => {
    await node.restart("SIGTERM", { ...node.settings, args: ["--standby", "1h30m"] });
    const image = await busyboxImage();
    const unnamed = await node.create(image);
    const none = await node.create(image, {}, { policy: { standbySeconds: 0 } });
    const standbyOf = async (id: string) => (await node.get(id)).policy?.standbySeconds;
    expect(await Promise.all([unnamed, none].map(standbyOf))).toEqual([5400, 0]);
  });
});
