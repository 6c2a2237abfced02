import { readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { EventType, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { runDirOf } from "../support/host.js";
import { runtimesThat } from "../support/matrix.js";
import { onEachRuntime } from "../support/runtimes.js";
import { livesOf, NOTING_HOOKS, runSession } from "../support/session.js";

onEachRuntime(({ node }) => {
  test("T2: a counter runs on through a checkpoint, and the snapshot can be restored", async () => {
    const id = await runSession(node, { hooks: NOTING_HOOKS });
    const lives = await livesOf(node, id);
    const sandbox = () => readFileSync(`${runDirOf(id)}/sandbox.pid`, "utf8");
    const before = sandbox();

    const checkpoint = await node.checkpoint(id);
    console.log(`T2: the workload was frozen for ${checkpoint.frozenMs.toFixed(0)} ms`);
    expect(checkpoint).toMatchObject({ degraded: "", frozeWorkload: true });
    expect(checkpoint.frozenMs).toBeGreaterThan(0);
    const states = (await node.eventsOf(checkpoint)).filter(
      (it) => it.type === EventType.STATE_CHANGED,
    );
    expect(states.map(({ state }) => state)).toEqual([
      InstanceState.CHECKPOINTING,
      InstanceState.RUNNING,
    ]);
    expect(await node.get(id)).toMatchObject({
      ready: true,
      latestSnapshotId: checkpoint.snapshotId,
    });
    // It is the same sandbox, never released or restored.
    expect(sandbox()).toBe(before);
    expect(await livesOf(node, id)).toEqual(lives);
    expect(await node.sh(id, "cat /hooks")).toBe("pre checkpoint\npost checkpoint");

    await node.stop(id);
    const resume = await node.resumeSnapshot(checkpoint.snapshotId, { requireMemory: true });
    expect(resume.degraded).toBe("");
    expect(await livesOf(node, id)).toEqual(lives);
    expect(await node.sh(id, "cat /hooks")).toBe("pre checkpoint\npost resume");
  });
}, runtimesThat("liveCheckpoint"));
