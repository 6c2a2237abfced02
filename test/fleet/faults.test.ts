import { once } from "node:events";
import { existsSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { beforeAll, expect, test } from "vitest";
import { S3 } from "../../src/bucket/s3.js";
import { leavingVerbs } from "../../src/fleet/leaving.js";
import {
  ErrorReason,
  InstanceState,
  OperationState,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { cliFor } from "../cli/cli.js";
import { armKillSwitch, crashAt } from "../support/crash.js";
import { eventually, key } from "../support/driver.js";
import { IS_FULL } from "../support/extent.js";
import { PEER_PORT, STORE } from "../support/fleet.js";
import { pidsOf } from "../support/host.js";
import { expectStatus } from "../support/reasons.js";
import { fleetForFile } from "./support.js";

const fleet = await fleetForFile();
const { nodes, runCounter, move, untilLost } = fleet;
const [a, b, c] = nodes;
const { barista } = cliFor(b.socket);
const backUp = (instanceId: string) => b.api.backUpInstance({ instanceId });
const hasFiles = ({ dataDir }, id: string) => existsSync(join(dataDir, "instances", id));

beforeAll(() => armKillSwitch(a));

test("when a node is lost, its uploaded sessions wake elsewhere, and one that ran is held", async () => {
  const [paused, timed, running, unsaved] = [
    await runCounter(a),
    await runCounter(a),
    await runCounter(a, { name: "ran" }),
    await runCounter(a),
  ];
  await Promise.all([a.pause(paused.id), a.pause(timed.id)]);
  await Promise.all([paused, timed, running].map(({ id }) => backUp(id)));
  await running.next(a);
  await a.api.setWake({ instanceId: timed.id, wakeAt: timestampFromMs(Date.now() + 6000) });
  await backUp(timed.id);
  // Its sandboxes go on, and the witness still hears them.
  await a.cutOff("all");

  await paused.next(b);
  await paused.untilHeardFrom(b);
  await eventually(async () => (await b.get(timed.id)).state === InstanceState.RUNNING);
  await timed.next(c);
  expect(await barista("ls")).toMatch(/ran +HELD/);
  await expectStatus(b.resume("ran"), Code.FailedPrecondition, ErrorReason.INSTANCE_HELD);
  expect((await running.siteOn(b).fetch("/")).status).toBe(503);
  await expect(barista("recover", unsaved.id)).rejects.toThrow("has nothing of");
  // A destroy that is refused has taken the instance, and must leave it held.
  await expect(b.api.destroyInstance({ instanceId: "ran" })).rejects.toThrow("idempotency");
  await expectStatus(b.resume("ran"), Code.FailedPrecondition, ErrorReason.INSTANCE_HELD);
  await b.destroy(unsaved.id);
  await barista("recover", "ran");
  expect(await b.get("ran")).toMatchObject({
    state: InstanceState.PAUSED,
    held: false,
    nodeId: b.id,
  });

  // The node dies as it removes a copy, and finishes that when it is back.
  writeFileSync(join(a.dir, "kill-switch"), "after relinquish let-go");
  const died = once(a.process, "exit");
  await a.cutOff();
  await died;
  await a.launch();
  await eventually(() => [paused, timed, running, unsaved].every(({ id }) => !hasFiles(a, id)));
  expect([pidsOf(running.id), pidsOf(unsaved.id)]).toEqual([[], []]);
  expect(fleet.witness.repeats).toEqual([]);
  // An operator has chosen to go back to the backup, so the counts since then come again.
  expect(await running.ask(a)).toMatchObject({ secret: running.secret, count: 2 });
  await b.destroy("ran");
  fleet.witness.repeats.length = 0;
});

test("a node that is cut off from etcd runs on and restores nothing, and gives up what was taken", async () => {
  const [counter, sleeper] = [await runCounter(a), await runCounter(a)];
  await a.pause(sleeper.id);
  await backUp(sleeper.id);
  await a.cutOff(fleet.etcd.port);
  await counter.next(a);
  await expectStatus(a.destroy(sleeper.id), Code.Unavailable, ErrorReason.FLEET_UNAVAILABLE);
  await expect(a.resume(sleeper.id)).rejects.toThrow("etcd");
  expect((await a.get(sleeper.id)).state).toBe(InstanceState.PAUSED);

  await untilLost(a, b);
  await sleeper.next(b);
  await expect(a.resume(sleeper.id)).rejects.toThrow("etcd");
  await a.cutOff();
  await sleeper.next(a);
  await fleet.untilAllUp();
  await counter.next(c);
});

test("a move that cannot reach the bucket leaves the session running, and nodes that cannot reach each other take nothing", async () => {
  const counter = await runCounter(a);
  await a.cutOff(fleet.s3.port);
  await expect(move(a, counter.id, b)).rejects.toThrow("The bucket");
  expect(await a.get(counter.id)).toMatchObject({ state: InstanceState.RUNNING, nodeId: a.id });
  await a.cutOff();

  await a.pause(counter.id);
  await backUp(counter.id);
  await b.cutOff(PEER_PORT);
  expect((await counter.siteOn(b).fetch("/")).status).toBe(503);
  expect(await c.get(counter.id)).toMatchObject({ nodeId: a.id, executionEpoch: 0n });
  await counter.next(c);
});

test("a node is killed at every step of a move", async () => {
  const { move: outer, handOver } = leavingVerbs({});
  const steps = [outer, handOver].flatMap(({ kind, steps }) =>
    steps.map(({ name }) => `${kind} ${name}`),
  );
  const counter = await runCounter(a);
  for (const moment of steps.flatMap((step) =>
    (IS_FULL ? ["before", "after"] : ["after"]).map((when) => `${when} ${step}`),
  )) {
    const request = { instanceId: counter.id, node: b.id, ...key() };
    expect(await crashAt(a, moment, () => a.api.moveInstance(request)), moment).toMatchObject({
      state: OperationState.DONE,
      degraded: "",
    });
    await counter.next(c);
    expect([hasFiles(a, counter.id), (await c.get(counter.id)).nodeId], moment).toEqual([
      false,
      b.id,
    ]);
    await fleet.untilAllUp();
    await move(b, counter.id, a);
  }
});

test("the node that a session moves to is killed as it takes the session in, and as it restores it", async () => {
  const counter = await runCounter(b);
  for (const moment of [
    "after GET heads",
    "after GET objects",
    "before resume restore",
    "after resume restore",
  ]) {
    const died = once(a.process, "exit");
    writeFileSync(join(a.dir, "kill-switch"), moment);
    const moving = b.settle(b.api.moveInstance({ instanceId: counter.id, node: a.id, ...key() }));
    await died;
    await a.launch();
    await moving;
    await fleet.untilAllUp();
    await counter.next(c);
    // If the node was found lost meanwhile, the session may be back already.
    if ((await c.get(counter.id)).nodeId !== b.id) await move(c, counter.id, b);
  }
});

test("no node collects the files of another's session whose head the bucket has lost", async () => {
  const counter = await runCounter(a);
  await a.pause(counter.id);
  await backUp(counter.id);
  const { signal } = new AbortController();
  const objects = new S3(STORE, fleet.s3.env);
  // The owner looks for a head once a minute, and must not repair this one yet.
  await a.cutOff(fleet.s3.port);
  for await (const name of objects.list(`heads/${counter.id}/`, signal))
    await objects.delete(name, signal);
  expect((await b.gc()).degraded).toContain(`barista backup ${counter.id}`);

  await a.cutOff();
  await backUp(counter.id);
  expect((await b.gc()).degraded).toBe("");
  await move(a, counter.id, c);
  await counter.next(c);
});
