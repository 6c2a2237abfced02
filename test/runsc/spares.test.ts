import { existsSync, realpathSync } from "node:fs";
import { basename } from "node:path";
import { afterEach, expect, test } from "vitest";
import { kill } from "../../src/host/processes.js";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { pidsIn, read, runDirOf, sparesOf, untilTidied } from "../support/host.js";
import { livesOf, runSession } from "../support/session.js";

const node = await nodeForFile();
const { nodeId } = await node.api.getNodeInfo({});
afterEach(() => node.destroyAll());

const placeOf = (id: string) => basename(realpathSync(runDirOf(id)));
const isRestoring = (pid: number) =>
  /^bundle\/runsc\/runsc\0.*\0restore\0/.test(read(`/proc/${pid}/cmdline`));

/** A paused instance, and the spare whose runsc waits to restore it. */
async function pausedWithSpare() {
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  await node.pause(id);
  await untilTidied(id);
  const spare = await eventually(() => sparesOf(nodeId).find((it) => pidsIn(it).some(isRestoring)));
  async function expectResumed() {
    await node.resume(id, { requireMemory: true });
    expect(await livesOf(node, id)).toEqual(lives);
  }
  return { id, spare, expectResumed };
}

test("a wake takes the runsc that waited, and a paused instance holds nothing", async () => {
  expect(sparesOf(nodeId)).toEqual([]);
  const { id, spare, expectResumed } = await pausedWithSpare();
  await expectResumed();
  expect(placeOf(id)).toBe(spare);
});

test("memory is not lost to a spare whose runsc was killed, or all of which was", async () => {
  const first = await pausedWithSpare();
  pidsIn(first.spare).filter(isRestoring).forEach(kill);
  await eventually(() => existsSync(`/run/barista/${first.spare}/ended`));
  await first.expectResumed();
  expect(placeOf(first.id)).toBe(first.spare);

  const second = await pausedWithSpare();
  pidsIn(second.spare).forEach(kill);
  await eventually(() => !sparesOf(nodeId).includes(second.spare));
  await second.expectResumed();
});

test("spares end with their node and leave nothing, however it ends", async () => {
  for (const signal of ["SIGTERM", "SIGKILL"] as const) {
    const { spare, expectResumed } = await pausedWithSpare();
    const pids = pidsIn(spare);
    await node.kill(signal);
    await eventually(() => sparesOf(nodeId).length === 0);
    await eventually(() => !pids.some((pid) => existsSync(`/proc/${pid}`)));
    await node.launch();
    await expectResumed();
  }
});

test("the next node removes the spares that were killed with the last", async () => {
  const { spare } = await pausedWithSpare();
  node.process.kill("SIGSTOP");
  pidsIn(spare).forEach(kill);
  await node.kill("SIGKILL");
  expect(sparesOf(nodeId)).toContain(spare);
  await node.launch();
  expect(sparesOf(nodeId)).not.toContain(spare);
});
