import { Code } from "@connectrpc/connect";
import { expect, test } from "vitest";
import {
  EventType,
  InstanceState,
  SnapshotOrigin,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { refusal } from "../support/driver.js";
import { untilTidied } from "../support/host.js";
import { rekey } from "../support/journal.js";
import { runtimesThat } from "../support/matrix.js";
import { onEachRuntime } from "../support/runtimes.js";
import { livesOf, NOTING_HOOKS, runSession } from "../support/session.js";

onEachRuntime(({ node }) => {
  test.each([
    ["cpu_class", { cpuClass: "cpu-of-another-host" }, "CPU_CLASS_MISMATCH"],
    ["runtime_bundle_ref", { runtimeBundleRef: "0".repeat(64) }, "BUNDLE_MISMATCH"],
    ["template_hash", { templateHash: "0".repeat(64) }, "BUNDLE_MISMATCH"],
  ])(
    "T8: another %s is refused under require_memory, and otherwise costs only the memory",
    async (_, keys, reason) => {
      const id = await runSession(node, { hooks: NOTING_HOOKS });
      const [life] = await livesOf(node, id);
      const { snapshotId } = await node.pause(id);
      const [original] = await node.snapshots(id);
      await rekey(node, { [snapshotId]: keys });

      expect(await refusal(node.resume(id, { requireMemory: true }))).toMatchObject({
        code: Code.FailedPrecondition,
        reason,
      });
      expect((await node.get(id)).state).toBe(InstanceState.PAUSED);
      await untilTidied(id);

      const resume = await node.resume(id);
      expect(resume.degraded).toMatch(new RegExp(`^${reason}: .*cold boot`));
      const events = await node.eventsOf(resume);
      expect(events.filter(({ type }) => type === EventType.DEGRADATION)).toMatchObject([
        { message: resume.degraded },
      ]);
      expect(events.map(({ type }) => type)).not.toContain(EventType.RESTORED);
      expect(await livesOf(node, id)).toEqual([life, expect.any(String)]);
      expect(await node.sh(id, "cat /hooks")).toBe("pre pause");

      // The refused memory is kept with its disk, so a host that fits it can still go on from there.
      expect(await node.snapshots(id)).toMatchObject([
        { snapshotId, origin: SnapshotOrigin.REFUSED },
      ]);
      await node.stop(id);
      const { cpuClass, runtimeBundleRef, templateHash } = original;
      await rekey(node, { [snapshotId]: { cpuClass, runtimeBundleRef, templateHash } });
      await node.resumeSnapshot(snapshotId, { requireMemory: true });
      expect(await livesOf(node, id)).toEqual([life]);
      await node.destroy(id);
    },
  );
}, runtimesThat("memorySnapshot"));
