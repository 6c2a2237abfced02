import { afterEach, expect, test } from "vitest";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { cliFor } from "./cli.js";

const node = await nodeForFile();
const image = await busyboxImage();
const { attempt, barista, json } = cliFor(node.socket);
const mark = (id: string, text: string) => node.sh(id, `echo ${text} | tee /disk >/tmp/memory`);
const marks = (id: string) => node.sh(id, "cat /disk /tmp/memory");

afterEach(() => node.destroyAll());

test("an instance is rolled back to a checkpoint, and forward to what that displaced", async () => {
  const id = await node.run(image);
  await mark(id, "first");
  const { stdout, stderr } = await attempt("checkpoint", id, "--name", "first");
  expect(stdout).toMatch(/^[0-7][0-9A-Z]{25}\n$/);
  expect(stderr).toMatch(/stood still for [\d.]+ m?s/);
  await mark(id, "second");

  await node.pause(id);
  const rollback = await attempt("resume", id, "--snapshot", "First");
  expect(await marks(id)).toBe("first\nfirst");
  const displaced = /kept as snapshot (\w+)/.exec(rollback.stderr)?.[1] ?? rollback.stderr;
  expect(await barista("snapshots")).toMatch(new RegExp(`^${displaced} .* DISPLACED `, "m"));

  await node.stop(id, 0);
  await barista("resume", id, "--snapshot", displaced);
  expect(await marks(id)).toBe("second\nsecond");
});

test("rollback works from RUNNING, PAUSED, STOPPED and FAILED, and get says why it FAILED", async () => {
  const id = await node.run(image, {
    process: { startCmd: ["/bin/sleep", "1000"] },
    resources: { memMib: 128n },
  });
  await mark(id, "good");
  await node.snapshot(id, "good");
  async function fail() {
    await node.sh(id, "rm /bin/sleep");
    await node.stop(id, 0);
    await expect(node.start(id)).rejects.toThrow();
    expect(await barista("get", id)).toMatch(/^state +FAILED$.*^failure +[^\n]*\/bin\/sleep/ms);
    const failure = {
      reason: "ERROR_REASON_INVALID_SPEC",
      message: expect.stringContaining("/bin/sleep"),
    };
    expect(await json("get", id)).toMatchObject([{ failure }]);
  }
  for (const reachState of [async () => {}, () => node.pause(id), () => node.stop(id, 0), fail]) {
    await mark(id, "bad");
    await reachState();
    const { snapshot_id: displaced } = await json("rollback", id, "good", "--require-memory");
    expect(await marks(id)).toBe("good\ngood");
    expect((await node.snapshots(id)).map(({ snapshotId }) => snapshotId)).toContain(displaced);
  }
});

test("a snapshot of another instance is refused, and neither instance moves", async () => {
  const [mine, other] = [await node.run(image), await node.run(image)];
  const { snapshot_id: theirs, frozen_ms } = await json("checkpoint", other);
  expect(frozen_ms).toBeGreaterThan(0);
  await Promise.all([node.stop(mine, 0), node.stop(other, 0)]);

  const refused = await attempt("resume", mine, "--snapshot", theirs);
  expect([refused.code, refused.stderr]).toEqual([6, expect.stringContaining(other)]);
  const unknown = await attempt("resume", mine, "--snapshot", "nameless");
  expect([unknown.code, unknown.stderr]).toEqual([1, expect.stringContaining('"nameless"')]);
  for (const id of [mine, other]) expect((await node.get(id)).stopReason).toBeDefined();
});

test("a named snapshot is listed, may outlive its instance, and is deleted", async () => {
  const id = await node.run(image);
  await node.pause(id);
  const snapshotId = await barista("snapshot", "create", id, "--name", "kept");
  await barista("destroy", id, "--keep-snapshots");
  expect(await json("snapshots", "--instance", id)).toContainEqual({
    snapshot_id: snapshotId,
    instance_id: id,
    name: "kept",
    kind: "SNAPSHOT_KIND_MEMORY_AND_DISK",
    tier: "SNAPSHOT_TIER_LOCAL",
    origin: "SNAPSHOT_ORIGIN_REQUESTED",
    cpu_class: expect.any(String),
    template_hash: expect.any(String),
    runtime_bundle_ref: expect.any(String),
    size_bytes: expect.any(Number),
    apparent_size_bytes: expect.any(Number),
    compacted: false,
    pre_snapshot_hook: { ran: false, timed_out: false, exit_code: 0 },
    created_at: expect.any(Number),
  });
  expect(await barista("snapshot", "delete", "kept")).toBe("");
  expect(await barista("snapshots")).not.toContain(snapshotId);
});

test("after a disk-only pause the resume says that it booted afresh", async () => {
  const id = await node.run(image);
  await mark(id, "before");
  await barista("pause", id, "--disk-only");
  expect((await attempt("resume", id, "--require-memory")).code).toBe(1);
  const { code, stderr } = await attempt("resume", id);
  expect([code, stderr]).toEqual([0, expect.stringMatching(/^resume: degraded: /m)]);
  expect(await node.sh(id, "cat /disk; ls /tmp")).toBe("before");
});
