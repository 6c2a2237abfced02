import { timestampFromMs, timestampMs } from "@bufbuild/protobuf/wkt";
import { afterEach, expect, test } from "vitest";
import {
  EventType,
  InstanceState,
  TtlAction,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { refusal } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { GATE, openGate } from "../support/gate.js";
import { livesOf, runSession } from "../support/session.js";

const node = await nodeForFile();

afterEach(() => node.destroyAll());

/** Sets a deadline that is as near as the node accepts. */
async function setNearDeadline(id: string, deadlineAction: TtlAction, leadMs = 1000) {
  const deadline = timestampFromMs(Date.now() + leadMs);
  const set = await node.update(id, { deadline, deadlineAction }).catch((error) => {
    if (!/deadline must lie between/.test(error.message)) throw error;
  });
  return set ? timestampMs(deadline) : setNearDeadline(id, deadlineAction, 2 * leadMs);
}

/** The events of one type, up to the instance's entry into a state. */
async function eventsUntil(id: string, wanted: InstanceState, ofType: EventType) {
  const events = await node.events(
    id,
    ({ type, state }) => type === EventType.STATE_CHANGED && state === wanted,
  );
  return events.filter(({ type }) => type === ofType);
}

test("a deadline pauses an instance that is in use, once", async () => {
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  const command = refusal(node.exec(id, ["sleep", "1000"]));
  const atMs = await setNearDeadline(id, TtlAction.PAUSE);

  const [warning, trigger] = await eventsUntil(id, InstanceState.PAUSED, EventType.TTL_WARNING);
  expect(warning.message).toContain("the deadline will pause the instance");
  expect(timestampMs(trigger.at)).toBeGreaterThanOrEqual(atMs);
  expect((await command).reason).toBe("GUEST_UNREACHABLE");
  expect((await node.get(id)).policy.deadline).toBeUndefined();
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
});

test("readiness follows ready_cmd both ways, with one event for each change", async () => {
  const id = await runSession(node, { process: { readyCmd: ["test", "!", "-e", "/tmp/busy"] } });
  await node.sh(id, "touch /tmp/busy");
  expect((await node.until(id, ({ ready }) => !ready)).state).toBe(InstanceState.RUNNING);
  await node.sh(id, "rm /tmp/busy");
  await node.untilReady(id);
  await node.checkpoint(id);
  await node.pause(id);
  await node.resume(id);
  await node.untilReady(id);
  await node.stop(id, 0);

  const changes = await eventsUntil(id, InstanceState.STOPPED, EventType.READY_CHANGED);
  expect(changes.map(({ message, state }) => `${InstanceState[state]} ${message}`)).toEqual([
    "RUNNING ready",
    "RUNNING not ready",
    "RUNNING ready",
    "PAUSING not ready",
    "RUNNING ready",
    "STOPPING not ready",
  ]);
});

test("a workload's end is noticed after a resume, and when no node was there to see it", async () => {
  const script = "echo $$ >/tmp/pid; exec sleep 1000";
  const process = { startCmd: ["sh", "-c", script], readyCmd: ["test", "-s", "/tmp/pid"] };
  const id = await runSession(node, { process });
  await node.pause(id);
  await node.resume(id);
  // The stop may cut the command's stream before its exit has been sent.
  await node.sh(id, "kill -KILL $(cat /tmp/pid)").catch(() => {});
  const { stopReason } = await node.untilState(id, InstanceState.STOPPED);
  expect(stopReason).toMatchObject({ requested: false, exitCode: 137 });
  expect(stopReason.detail).toContain("signal 9");

  const unseen = await runSession(node, { process: { startCmd: GATE } });
  const { address } = (await node.get(unseen)).network;
  await node.kill();
  await openGate(address);
  await node.launch();
  const ended = await node.untilState(unseen, InstanceState.STOPPED);
  expect(ended.stopReason).toMatchObject({ requested: false, exitCode: 0 });
});
