import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { EventType } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { nodeForFile } from "../support/fixtures.js";
import { livesOf, runSession } from "../support/session.js";

const node = await nodeForFile();

// The hook also runs after the checkpoint itself, when the snapshot has already been taken.
const DRAW = "head -c 16 /dev/urandom | md5sum >>/tmp/draws";

test("T9: the same bytes restored twice draw different numbers inside the hook", async () => {
  const id = await runSession(node, { hooks: { postRestoreCmd: ["sh", "-c", DRAW] } });
  const lives = await livesOf(node, id);
  const snapshotId = await node.snapshot(id);
  const folder = join(node.dataDir, "snapshots", snapshotId, "memory");
  const bytes = () =>
    ["checkpoint.img", "pages.img"].map((name) =>
      createHash("sha256")
        .update(readFileSync(join(folder, name)))
        .digest("hex"),
    );
  const saved = bytes();

  const draws = new Set<string>();
  for (const _ of [1, 2]) {
    await node.stop(id);
    const resume = await node.resumeSnapshot(snapshotId, { requireMemory: true });
    expect(resume.degraded).toBe("");
    const order = (await node.eventsOf(resume)).map(({ type, message }) =>
      type === EventType.RESTORED ? "restored" : message,
    );
    expect(order.filter((it) => /^(restored|post-restore-hook)$/.test(it))).toEqual([
      "restored",
      "post-restore-hook",
    ]);
    // One line in a file that is memory: this life began at the snapshot, and not at the last one's end.
    const lines = (await node.sh(id, "cat /tmp/draws")).split("\n");
    expect(lines).toHaveLength(1);
    expect(await livesOf(node, id)).toEqual(lives);
    expect(bytes()).toEqual(saved);
    draws.add(lines[0]);
  }
  expect(draws.size).toBe(2);
});
