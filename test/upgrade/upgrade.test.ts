// Each release stores instances and snapshots in a data directory, and this build opens them.
import { createHash } from "node:crypto";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { toJson } from "@bufbuild/protobuf";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { GUEST_BUNDLE_DIR } from "../../src/core/guest-layout.js";
import {
  InstanceSchema,
  InstanceState,
  SnapshotSchema,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { isPackName } from "../../src/snapshots/pages/pack-folder.js";
import { eventually } from "../support/driver.js";
import { meetsAll } from "../support/extent.js";
import { readFile, writeFile } from "../support/files.js";
import { pidsOf } from "../support/host.js";
import { runtimesThat } from "../support/matrix.js";
import { makeNodeDir, TestNode } from "../support/node.js";
import { flip, flipMemory, hasChecksums } from "../support/rot.js";
import { releases } from "./releases.js";
import { expectBootedAgain, expectWhole, logOf, runAndWrite, type Session } from "./sessions.js";

const THIS_BUILD = join(import.meta.dirname, "../..");
const WITH_MEMORY = { requireMemory: true };

const cases = releases().flatMap((release) =>
  runtimesThat("nodeNetwork").map((runtime) => ({ ...release, runtime })),
);

describe.each(cases)("what $version stored on $runtime", ({ dir, runtime }) => {
  /** Every boot is dear on an emulator, so an ordinary run has only one there. */
  const bootsFreely = meetsAll(runtime);
  let node: TestNode;
  let stored: Awaited<ReturnType<typeof store>>;
  let before: Awaited<ReturnType<typeof inventory>>;

  async function forkOf(session: Session, snapshotId: string): Promise<Session> {
    const { instanceId, degraded } = await node.fork(snapshotId, WITH_MEMORY);
    expect(degraded).toBe("");
    return { ...session, id: instanceId };
  }

  async function resume(session: Session) {
    expect((await node.resume(session.id, WITH_MEMORY)).degraded).toBe("");
    await expectWhole(node, session);
  }

  async function store() {
    const paused = await runAndWrite(node, "paused");
    const compactedSnapshot = await node.snapshot(paused.id, "compacted");
    const another = (name: string) =>
      bootsFreely ? runAndWrite(node, name) : forkOf(paused, compactedSnapshot);
    const compacted = await another("compacted");
    await node.pause(compacted.id);
    await node.gc();

    const plainSnapshot = await node.snapshot(paused.id, "plain");
    const runningFork = await forkOf(paused, plainSnapshot);
    // Its log is fetched a moment after its restore, which must not be after the inventory.
    await eventually(() => logOf(node, runningFork.id));
    await node.sh(paused.id, "touch /after-the-snapshots");
    await node.pause(paused.id);
    const few = { paused, compacted, runningFork, compactedSnapshot, plainSnapshot };
    return { ...few, more: bootsFreely ? await storeMore() : undefined };
  }

  async function storeMore() {
    const running = await runAndWrite(node, "running");
    const stopped = await runAndWrite(node, "stopped");
    await node.stop(stopped.id);
    const diskOnly = await runAndWrite(node, "disk-only");
    await node.pause(diskOnly.id, { keepMemory: false });
    const destroyed = await runAndWrite(node, "destroyed");
    const keptSnapshot = await node.snapshot(destroyed.id, "kept");
    await node.destroy(destroyed.id, { keepSnapshots: true });
    const pausedFork = await forkOf(destroyed, keptSnapshot);
    await node.pause(pausedFork.id);
    return { running, stopped, diskOnly, destroyed, keptSnapshot, pausedFork };
  }

  /** As JSON, which leaves out the fields that a release does not have. */
  async function inventory() {
    const { instances } = await node.api.listInstances({});
    const ids = instances
      .filter(({ state }) => state !== InstanceState.DESTROYED)
      .map(({ spec }) => spec?.instanceId ?? "");
    return {
      nodeId: (await node.api.getNodeInfo({})).nodeId,
      instances: instances.map((it) =>
        toJson(InstanceSchema, { ...it, ready: false, updatedAt: undefined }),
      ),
      snapshots: (await node.snapshots("")).map((it) => toJson(SnapshotSchema, it)),
      logs: await Promise.all(ids.map((id) => logOf(node, id))),
      hasProcesses: ids.map((id) => pidsOf(id).length > 0),
    };
  }

  async function expectAgentOf(build: string, id: string) {
    const agent = readFileSync(join(build, "dist/bundled/agent.cjs"));
    const sum = await node.sh(id, `md5sum <${GUEST_BUNDLE_DIR}/agent.cjs`);
    expect(sum).toBe(`${createHash("md5").update(agent).digest("hex")}  -`);
  }

  /** Has this build do all that it can with a sandbox that runs the release's agent. */
  async function exercise(session: Session) {
    const { id } = session;
    await expectAgentOf(dir, id);
    const echo = await node.exec(id, ["sh", "-c", "cat; echo err >&2; exit 3"], { stdin: "in" });
    expect(echo).toEqual({ stdout: "in", stderr: "err\n", code: 3 });
    await writeFile(node, id, "/note", "first");
    const snapshotId = await node.snapshot(id);
    await writeFile(node, id, "/note", "second");

    const fork = await forkOf(session, snapshotId);
    await expectWhole(node, fork);
    await node.destroy(fork.id);

    await node.pause(id, WITH_MEMORY);
    await resume(session);
    expect(String(await readFile(node, id, "/note"))).toBe("second");
    await node.pause(id, WITH_MEMORY);
    await node.resumeSnapshot(snapshotId, WITH_MEMORY);
    await expectWhole(node, session);
    expect(String(await readFile(node, id, "/note"))).toBe("first");
    await expectAgentOf(dir, id);
  }

  beforeAll(async () => {
    // The folder is empty, since the bundles that other nodes begin with are this build's.
    const settings = { runtimes: [runtime] };
    node = new TestNode(await makeNodeDir(false), settings);
    await node.launch({ ...settings, cli: join(dir, "dist/cli/main.js") });
    stored = await store();
    before = await inventory();
    await node.restart();
  }, 900_000);

  afterAll(() => node.close());

  test("every instance, snapshot and log is listed as it was", async () => {
    expect(await inventory()).toMatchObject(before);
    const isCompacted = async (id: string) => (await node.snapshots(id)).map((it) => it.compacted);
    expect(await isCompacted(stored.compacted.id)).toEqual([true]);
    expect(await isCompacted(stored.paused.id)).toEqual([true, false, false]);
  });

  test("a fork that was running runs on, and can be paused", async () => {
    const { runningFork } = stored;
    await expectWhole(node, runningFork);
    await node.pause(runningFork.id, WITH_MEMORY);
    await resume(runningFork);
    await node.destroy(runningFork.id);
  });

  test("a compacted instance resumes", async () => {
    await resume(stored.compacted);
    await node.destroy(stored.compacted.id);
  });

  test("paused memory has a checksum from now on, even where the release gave it none", async () => {
    const { id } = stored.paused;
    const snapshotId = (await node.get(id)).latestSnapshotId;
    await eventually(() => hasChecksums(node, snapshotId));
    await flipMemory(node, snapshotId);
    await node.restart();
    await expect(node.resume(id, WITH_MEMORY)).rejects.toThrow(/does not match its checksum/);
    await flipMemory(node, snapshotId);
  });

  test("a paused instance resumes, and rolls back to its named snapshots", async () => {
    const { paused, plainSnapshot, compactedSnapshot } = stored;
    await resume(paused);
    await node.sh(paused.id, "test -e /after-the-snapshots");
    for (const snapshotId of [plainSnapshot, compactedSnapshot]) {
      await node.pause(paused.id, WITH_MEMORY);
      await node.resumeSnapshot(snapshotId, WITH_MEMORY);
      await expectWhole(node, paused);
      await node.sh(paused.id, "test ! -e /after-the-snapshots && touch /after-the-snapshots");
    }
    await expectAgentOf(dir, paused.id);
    await node.destroy(paused.id, { keepSnapshots: true });
  });

  test("named snapshots can be forked after a collection, and after a flipped bit in each pack", async () => {
    const { paused, plainSnapshot, compactedSnapshot } = stored;
    const named = [plainSnapshot, compactedSnapshot];
    for (const { snapshotId } of await node.snapshots(paused.id)) {
      if (!named.includes(snapshotId)) await node.deleteSnapshot(snapshotId);
    }
    expect((await node.gc()).degraded).toBe("");
    // The release's packs have now been given parity, like the others.
    const pages = join(node.dataDir, "pages");
    for (const name of readdirSync(pages).filter(isPackName)) await flip(join(pages, name), 50);
    for (const snapshotId of named) {
      const fork = await forkOf(paused, snapshotId);
      await expectWhole(node, fork);
      await node.destroy(fork.id);
    }
  });

  if (!bootsFreely) return;
  const more = () => stored.more as NonNullable<typeof stored.more>;

  test("a running instance keeps its agent through every verb, until a start takes the new one", async () => {
    const { running } = more();
    await expectWhole(node, running);
    await exercise(running);
    await node.stop(running.id);
    expect((await node.start(running.id)).degraded).toBe("");
    await expectBootedAgain(node, running);
    await expectAgentOf(THIS_BUILD, running.id);
    await node.destroy(running.id);
  });

  test("a paused fork resumes, and a snapshot that outlived its instance runs", async () => {
    const { pausedFork, destroyed, keptSnapshot } = more();
    await resume(pausedFork);
    const fork = await forkOf(destroyed, keptSnapshot);
    await expectWhole(node, fork);
    for (const { id } of [pausedFork, fork]) await node.destroy(id);
  });

  test("a stopped instance, and one paused with its disk alone, boot on their disks", async () => {
    const { stopped, diskOnly } = more();
    await node.start(stopped.id);
    await node.resume(diskOnly.id);
    for (const session of [stopped, diskOnly]) {
      await expectBootedAgain(node, session);
      await expectAgentOf(THIS_BUILD, session.id);
    }
  });
});
