import { readdirSync } from "node:fs";
import { join } from "node:path";
import { Code } from "@connectrpc/connect";
import { afterEach, describe, expect, onTestFinished, test } from "vitest";
import {
  InstanceState,
  SnapshotKind,
  SnapshotOrigin,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { Barista } from "../../src/sdk/index.js";
import { eventually, key, refusal } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { heldFor } from "../support/host.js";
import { runtimesThat } from "../support/matrix.js";
import { provide } from "../support/runtimes.js";
import { capture, livesOf, runSession } from "../support/session.js";

const KEPT = 2;

describe.each(runtimesThat("memorySnapshot"))("on %s", async (runtime) => {
  const args = ["--keep-automatic-snapshots", String(KEPT)];
  const node = await nodeForFile({ ...(await provide(runtime)), args });
  afterEach(() => node.destroyAll());

  const mark = (id: string, text: string) => node.sh(id, `echo ${text} | tee /disk >/tmp/memory`);
  const marks = (id: string) => node.sh(id, "cat /disk /tmp/memory | xargs");
  const idsOf = async (id: string) => (await node.snapshots(id)).map((it) => it.snapshotId);
  const folders = () => readdirSync(join(node.dataDir, "snapshots")).sort();

  test("what a client typed after the snapshot is not typed again after a rollback", async () => {
    const id = await runSession(node);
    const barista = new Barista({ node: node.socket });
    onTestFinished(() => barista.close());
    const shell = await (await barista.connect(id)).spawn(["sh"]);
    const snapshotId = await capture(node, id);
    shell.stdin.write(": >/typed\n");
    await node.sh(id, "until [ -e /typed ]; do sleep 0.05; done");
    await node.pause(id);
    await node.resumeSnapshot(snapshotId, { requireMemory: true });

    shell.stdin.end();
    await expect(shell.wait()).rejects.toMatchObject({ code: Code.DataLoss });
    expect((await node.exec(id, ["test", "-e", "/typed"])).code).toBe(1);
  });

  test("a snapshot is resumed any number of times, each time with its own memory and disk", async () => {
    const id = await runSession(node);
    const lives = await livesOf(node, id);
    const taken = {};
    for (const name of ["older", "newer"]) {
      await mark(id, name);
      taken[name] = await capture(node, id, name);
    }

    for (const [turn, name] of ["older", "newer", "older"].entries()) {
      await node.sh(id, "echo since | tee /disk /tmp/memory /since");
      await (turn % 2 ? node.stop(id, 0) : node.pause(id));
      expect((await node.resumeSnapshot(taken[name], { requireMemory: true })).degraded).toBe("");
      expect(await marks(id)).toBe(`${name} ${name}`);
      await node.sh(id, "test ! -e /since");
      expect(await livesOf(node, id)).toEqual(lives);
    }
    expect((await node.get(id)).stopReason).toBeUndefined();
  });

  test("the state that a rollback displaces is kept, with its memory if it had any", async () => {
    const id = await runSession(node);
    const [life] = await livesOf(node, id);
    const early = await capture(node, id);
    await mark(id, "paused");
    await node.pause(id);
    const paused = (await node.resumeSnapshot(early)).snapshotId;
    await mark(id, "stopped");
    await node.stop(id, 0);

    const stopped = (await node.resumeSnapshot(paused, { requireMemory: true })).snapshotId;
    expect(await marks(id)).toBe("paused paused");
    expect(await node.snapshots(id)).toMatchObject([
      { snapshotId: early },
      { snapshotId: paused, origin: SnapshotOrigin.DISPLACED, kind: SnapshotKind.MEMORY_AND_DISK },
      { snapshotId: stopped, origin: SnapshotOrigin.DISPLACED, kind: SnapshotKind.DISK_ONLY },
    ]);

    await node.stop(id, 0);
    const strict = await refusal(node.resumeSnapshot(stopped, { requireMemory: true }));
    expect(strict.reason).toBe("SNAPSHOT_INVALIDATED");
    expect((await node.get(id)).state).toBe(InstanceState.STOPPED);
    expect((await node.resumeSnapshot(stopped)).degraded).toContain("cold boot");
    expect(await marks(id)).toBe("stopped");
    expect(await livesOf(node, id)).toEqual([life, expect.any(String)]);
  });

  test("only the latest automatic snapshots are kept, with the one that is being resumed", async () => {
    const id = await runSession(node);
    const requested = await capture(node, id);
    const rollBack = async (to: string) => {
      await node.stop(id, 0);
      return (await node.resumeSnapshot(to)).snapshotId;
    };
    const displaced = [];
    while (displaced.length <= KEPT) displaced.push(await rollBack(requested));
    expect(await idsOf(id)).toEqual([requested, ...displaced.slice(-KEPT)]);

    const oldest = displaced.at(-KEPT);
    const newest = await rollBack(oldest);
    const kept = [requested, oldest, newest];
    expect(await idsOf(id)).toEqual(kept);
    await eventually(() => String(folders()) === String(kept));
  });

  test("a destroy cancels a rollback, and keeps no memory that has run", async () => {
    const hooks = { postRestoreCmd: ["sleep", "1000"], postRestoreTimeoutMs: 600_000 };
    const id = await runSession(node, { hooks });
    await node.pause(id);
    const value = await node.snapshot(id);
    const target = { case: "snapshotId", value } as const;
    const { opId } = await node.api.resumeInstance({ target, ...key() });
    const operation = () => node.api.getOperation({ opId });
    await eventually(async () => (await operation()).currentStep === "post-restore-hook");

    await node.destroy(id, { keepSnapshots: true });
    const { error, snapshotId: displaced } = await operation();
    expect(error.message).toContain("Cancelled");
    expect([await idsOf(id), heldFor(id)]).toEqual([[value, displaced], []]);
    await eventually(() => String(folders()) === String([value, displaced]));
    await node.destroy(id);
  });
});
