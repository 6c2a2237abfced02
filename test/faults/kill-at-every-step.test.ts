import { readdirSync, readFileSync } from "node:fs";
import { mkdtemp, rename, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { ulid } from "ulid";
import { afterEach, beforeAll, expect, onTestFinished, test } from "vitest";
import {
  type Operation,
  OperationState,
  InstanceState as State,
  WakeKind,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { makeImage } from "../../src/images/make-image.js";
import { armKillSwitch, crashAt, expectNoOrphans } from "../support/crash.js";
import { key } from "../support/driver.js";
import { IS_FULL, USUAL_CRASHES } from "../support/extent.js";
import { addBusybox, busyboxImage } from "../support/images.js";
import { startRegistry } from "../support/registry.js";
import { heldElsewhere, onEachRuntime } from "../support/runtimes.js";
import { capture, livesOf, NOTING_HOOKS, SESSION } from "../support/session.js";
import { allVerbs } from "../support/verbs.js";

const MOMENTS = allVerbs.flatMap(({ kind, steps }) =>
  steps.flatMap(({ name }) => ["before", "after"].map((when) => [when, kind, name])),
);

/** The steps that no operation has on a runtime that keeps no memory. */
const NEEDS_MEMORY = /^(checkpoint|create_snapshot) |^resume (stage|roll-back|post-restore-hook)/;

/** Likewise on one that takes snapshots only of what is at rest. */
const NEEDS_CHECKPOINT = /^checkpoint |^create_snapshot (?!seal)/;

/** Likewise on one that does not fork. */
const NEEDS_FORK = /^(fork|fork_many|capture|(create|build|delete)_template) |^run fork/;

/** These operations are served by runsc alone, or have all their steps only there. */
const NEEDS_RUNSC = /^(commit|push|resize|grow|create_volume|delete_volume|\w+_capsule) /;

/** No runtime has a part in these steps, so one is enough. */
const ONLY_IMAGES = /^(remove_image|collect_garbage) |^pull keep-image/;

/** The moments within a step at which the page store changes, and the step. */
const PAGE_STORE_MOMENTS = [
  ["placing pack", "collect-pages"],
  ["removing pack", "collect-pages"],
  ["placing pack", "compact-snapshots"],
  ["placing recipe", "compact-snapshots"],
  ["placing expansion", "restore"],
].flatMap((rest) => ["before", "after"].map((when) => [when, ...rest]));

/** The moments of a pause that keeps its sandbox, and of the wake, with where the memory then comes from. */
const STANDBY_MOMENTS = [
  { moment: "after announcing a call", kind: "pause", isGvisors: true, isUsual: true },
  { moment: "before noting the freeze", kind: "pause", isGvisors: true, isUsual: true },
  { moment: "after pause save", kind: "pause" },
  { moment: "before pause release", kind: "pause", from: WakeKind.STANDBY },
  { moment: "after pause release", kind: "pause", from: WakeKind.STANDBY, isUsual: true },
  { moment: "before resume restore", kind: "resume", from: WakeKind.DISK },
  { moment: "before marking memory", kind: "resume", from: WakeKind.DISK },
  { moment: "after marking memory", kind: "resume", from: WakeKind.DISK, isUsual: true },
  { moment: "after leaving standby", kind: "resume", from: WakeKind.STANDBY, isUsual: true },
  { moment: "after announcing a call", kind: "resume", from: WakeKind.STANDBY, isGvisors: true },
  {
    moment: "before noting the thaw",
    kind: "resume",
    from: WakeKind.STANDBY,
    isGvisors: true,
    isUsual: true,
  },
  { moment: "after resume restore", kind: "resume", from: WakeKind.STANDBY },
];

interface Scenario {
  submit(key: { idempotencyKey: string }): Promise<Operation>;
  /** Runs once the operation has ended, as DONE or as undone. */
  check(operation: Operation, isDone: boolean): Promise<void>;
}

onEachRuntime(({ node, can, runtime, settings }) => {
  beforeAll(() => armKillSwitch(node));
  afterEach(() => node.destroyAll());

  const network = can.nodeNetwork ? { allowHostPorts: [9] } : undefined;
  const resources = can.diskQuota ? SESSION.resources : { memMib: 128n };
  const session = { ...SESSION, resources, network, hooks: NOTING_HOOKS };
  const stateOf = async (id: string) => (await node.get(id)).state;
  const NEW_LIFE = expect.any(String);

  async function booted() {
    const instanceId = await node.run(await busyboxImage(), session);
    const [life] = await livesOf(node, instanceId);
    return { instanceId, life };
  }

  let lifeOfTemplate: string | undefined;

  /** A fork costs a fraction of a boot. Only a save tells them apart, by memory that is shared. */
  async function running() {
    if (!can.cowFork && !can.fullCopyFork) return booted();
    if (!lifeOfTemplate) {
      const { instanceId: source, life } = await booted();
      await node.done(node.api.createTemplate({ name: "session", source, ...key() }));
      await node.destroy(source);
      lifeOfTemplate = life;
    }
    const { instanceId } = await node.fork("session", { requireMemory: true });
    await node.sh(instanceId, "rm /hooks");
    return { instanceId, life: lifeOfTemplate };
  }

  /** An image that the node does not have yet. */
  async function newImage() {
    const layout = await mkdtemp(join(node.dir, "image-"));
    const image = await makeImage(layout, "latest", async (rootfs) => {
      await addBusybox(rootfs);
      await writeFile(join(rootfs, "unique"), layout);
    });
    const { digest } = JSON.parse(readFileSync(join(layout, "index.json"), "utf8")).manifests[0];
    const spec = { ...session, instanceId: ulid(), template: { oci: { image, digest } } };
    return { layout, image, digest, spec, instanceId: spec.instanceId };
  }

  /** The same process runs on, and is not left quiesced. */
  async function expectRunningOn(id: string, life: string) {
    expect(await livesOf(node, id)).toEqual([life]);
    expect(await node.sh(id, "tail -1 /hooks")).toMatch(/^post /);
  }

  const capturing = (method: "checkpointInstance" | "createSnapshot") => async () => {
    const { instanceId, life } = await (method === "createSnapshot" ? running() : booted());
    if (!can.liveCheckpoint) await node.pause(instanceId);
    return {
      submit: (key) => node.api[method]({ instanceId, ...key }),
      async check() {
        if (!can.liveCheckpoint) await node.resume(instanceId, { requireMemory: true });
        await expectRunningOn(instanceId, life);
        // A snapshot is whole, or it is not listed.
        for (const { snapshotId } of await node.snapshots(instanceId)) {
          await node.stop(instanceId);
          await node.resumeSnapshot(snapshotId, { requireMemory: true });
          await expectRunningOn(instanceId, life);
        }
      },
    } satisfies Scenario;
  };

  const removing = (submit: (image: string, key: object) => Promise<Operation>) => async () => {
    const { digest, image } = await newImage();
    await node.pull(image);
    return {
      submit: (key) => submit(image, key),
      async check({ removed }) {
        expect(removed?.imageNames).toContain(image);
        expect(removed?.images.map((it) => it.digest)).toContain(digest);
        expect((await node.api.listImages({})).images.map((it) => it.digest)).not.toContain(digest);
      },
    } satisfies Scenario;
  };

  /** A checkpoint and a pause to compact, and for a collection also pages that are no longer needed. */
  async function collecting(step: string): Promise<Scenario> {
    const { instanceId, life } = await running();
    await node.sh(instanceId, "head -c 2000000 /dev/urandom >/tmp/doomed");
    const doomed = step === "collect-pages" && (await node.snapshot(instanceId));
    await node.sh(instanceId, "rm /tmp/doomed");
    const snapshotId = await node.snapshot(instanceId);
    await node.pause(instanceId);
    if (doomed) {
      // The first snapshot leaves its packs with gaps, and the last leaves some wholly unneeded.
      const last = await node.run(await busyboxImage(), { resources });
      await node.pause(last);
      await node.gc();
      await Promise.all([node.deleteSnapshot(doomed), node.destroy(last)]);
    }
    return {
      submit: (key) => node.api.collectGarbage(key),
      async check({ degraded }) {
        expect(degraded).toBe("");
        expect(await node.snapshots(instanceId)).toMatchObject(Array(2).fill({ compacted: true }));
        await node.resume(instanceId, { requireMemory: true });
        await expectRunningOn(instanceId, life);
        await expectRunningOn((await node.fork(snapshotId)).instanceId, life);
      },
    };
  }

  async function forking(step: string): Promise<Scenario> {
    const { instanceId: parent, life } = await running();
    const hasMemory = step !== "cold-boot";
    if (!hasMemory) await node.stop(parent);
    const fromSnapshot = step === "copy";
    const source = fromSnapshot
      ? { sourceSnapshotId: await node.snapshot(parent) }
      : { sourceInstanceId: parent };
    const targetInstanceId = ulid();
    return {
      submit: (key) => node.api.forkInstance({ ...source, targetInstanceId, ...key }),
      async check(_, isDone) {
        if (!hasMemory)
          return expect(await livesOf(node, targetInstanceId)).toEqual([life, NEW_LIFE]);
        if (!fromSnapshot) await expectRunningOn(parent, life);
        if (isDone) await expectForkOf(life, targetInstanceId);
      },
    };
  }

  /** The instance goes on from that process, which has been told of the fork exactly once. */
  async function expectForkOf(life: string, id: string) {
    await expectRunningOn(id, life);
    expect(await node.sh(id, "grep -c 'post fork' /hooks")).toBe("1");
    expect(await node.sh(id, "hostname")).toBe(id.toLowerCase());
  }

  async function resizing(): Promise<Scenario> {
    const { instanceId, life } = await running();
    const resources = { memMib: 256n, diskMib: 128n };
    return {
      submit: (key) => node.api.resizeInstance({ instanceId, resources, ...key }),
      async check() {
        expect((await node.get(instanceId)).resources).toMatchObject(resources);
        await expectRunningOn(instanceId, life);
        await node.sh(instanceId, "fallocate -l 80M /large");
      },
    };
  }

  async function exported() {
    if (!lifeOfTemplate) await node.destroy((await running()).instanceId);
    const { capsuleId } = await node.done(node.api.exportCapsule({ source: "session", ...key() }));
    return { capsuleId, life: lifeOfTemplate };
  }

  const capsuleFolders = () => readdirSync(join(node.dataDir, "capsules"));
  const volumeFolders = () => readdirSync(join(node.dataDir, "volumes"));
  const newVolume = { name: "data", sizeMib: 16n };

  const templates = async () =>
    (await node.api.listTemplates({})).templates.filter(({ name }) => name === "base");

  /** For each verb, a situation in which its plan has the step. */
  const scenarios: Record<string, (step: string) => Promise<Scenario>> = {
    async pull() {
      const { image, digest, spec } = await newImage();
      return {
        submit: (key) => node.api.pullImage({ image, ...key }),
        async check(operation) {
          expect(operation.image?.digest).toBe(digest);
          expect(await livesOf(node, await node.run(image, spec))).toHaveLength(1);
        },
      };
    },

    remove_image: removing((image, key) => node.api.removeImage({ image, ...key })),
    collect_garbage: (step) =>
      /image/.test(step)
        ? removing((_, key) => node.api.collectGarbage({ all: true, ...key }))()
        : collecting(step),

    async create() {
      const { spec, instanceId } = await newImage();
      return {
        submit: (key) => node.api.createInstance({ spec, ...key }),
        async check() {
          await node.start(instanceId);
          expect(await livesOf(node, instanceId)).toHaveLength(1);
        },
      };
    },

    // A start has all its steps when it retries a create that found no image.
    async start() {
      const { layout, spec, instanceId } = await newImage();
      await rename(layout, `${layout}.away`);
      await node.settle(node.api.createInstance({ spec, ...key() }));
      await rename(`${layout}.away`, layout);
      return {
        submit: (key) => node.api.startInstance({ instanceId, ...key }),
        check: async () => expect(await livesOf(node, instanceId)).toHaveLength(1),
      };
    },

    async run(step) {
      if (step === "fork") {
        const { instanceId: source, life } = await running();
        const value = { source, targetInstanceId: ulid() };
        return {
          submit: (key) => node.api.runInstance({ source: { case: "fork", value }, ...key }),
          check: () => expectForkOf(life, value.targetInstanceId),
        };
      }
      const value = { spec: await node.spec(await busyboxImage(), session) };
      return {
        submit: (key) => node.api.runInstance({ source: { case: "create", value }, ...key }),
        async check({ instanceId, partIds }) {
          expect(partIds).toHaveLength(2);
          expect(await livesOf(node, instanceId)).toHaveLength(1);
        },
      };
    },

    async stop() {
      const { instanceId, life } = await running();
      return {
        submit: (key) => node.api.stopInstance({ instanceId, graceSeconds: 60, ...key }),
        async check() {
          expect((await node.get(instanceId)).stopReason).toMatchObject({ exitCode: 0 });
          await node.start(instanceId);
          expect(await livesOf(node, instanceId)).toEqual([life, NEW_LIFE]);
        },
      };
    },

    async pause() {
      const { instanceId, life } = await booted();
      return {
        submit: (key) => node.api.pauseInstance({ instanceId, ...key }),
        async check(_, isDone) {
          if (isDone) await node.resume(instanceId);
          if (can.memorySnapshot || !isDone) await expectRunningOn(instanceId, life);
          else expect(await livesOf(node, instanceId)).toEqual([life, NEW_LIFE]);
        },
      };
    },

    async resume(step) {
      const { instanceId, life } = await running();
      const keepMemory = can.memorySnapshot && step !== "cold-boot";
      await node.pause(instanceId, { keepMemory });
      const target = /stage|roll-back/.test(step)
        ? ({ case: "snapshotId", value: await node.snapshot(instanceId) } as const)
        : ({ case: "instanceId", value: instanceId } as const);
      return {
        submit: (key) => node.api.resumeInstance({ target, ...key }),
        async check(_, isDone) {
          if (!isDone) await node.resume(instanceId, { requireMemory: true });
          if (!keepMemory) return expect(await livesOf(node, instanceId)).toEqual([life, NEW_LIFE]);
          await expectRunningOn(instanceId, life);
          expect(await node.sh(instanceId, "grep -c 'post resume' /hooks")).toBe("1");
        },
      };
    },

    checkpoint: capturing("checkpointInstance"),
    create_snapshot: capturing("createSnapshot"),

    fork: forking,
    capture: forking,

    async fork_many() {
      const { instanceId: source, life } = await running();
      const targets = [{ instanceId: ulid() }, { instanceId: ulid() }];
      return {
        submit: (key) => node.api.forkInstance({ source, count: 2, targets, ...key }),
        async check({ partIds }) {
          // One capture, and the two forks.
          expect(partIds).toHaveLength(3);
          await expectRunningOn(source, life);
          for (const { instanceId } of targets) await expectForkOf(life, instanceId);
        },
      };
    },

    async create_template() {
      const { instanceId: source, life } = await running();
      return {
        submit: (key) => node.api.createTemplate({ name: "base", source, replace: true, ...key }),
        async check({ snapshotId }) {
          expect(await templates()).toMatchObject([{ name: "base", snapshot: { snapshotId } }]);
          await expectRunningOn(source, life);
          await node.destroy(source);
          const { instanceId } = await node.fork("base", { requireMemory: true });
          await expectForkOf(life, instanceId);
          await node.done(node.api.deleteTemplate({ name: "base", ...key() }));
        },
      };
    },

    async build_template() {
      const value = { spec: await node.spec(await busyboxImage(), session) };
      const request = { template: { name: "base" }, run: { source: { case: "create", value } } };
      return {
        submit: (key) => node.api.buildTemplate({ ...request, ...key }),
        async check() {
          const { instanceId } = await node.fork("base", { requireMemory: true });
          expect(await livesOf(node, instanceId)).toHaveLength(1);
          await node.done(node.api.deleteTemplate({ name: "base", ...key() }));
        },
      };
    },

    resize: resizing,
    grow: resizing,

    async commit() {
      const { instanceId: source, life } = await running();
      return {
        submit: (key) => node.api.commitInstance({ source, name: "made", ...key }),
        async check({ image }) {
          await expectRunningOn(source, life);
          const rootfs = join(node.dataDir, "images", image.digest.replace(":", "-"), "rootfs");
          expect(readFileSync(join(rootfs, "log"), "utf8")).toContain(`${life} 1\n`);
          expect(await node.snapshots(source)).toEqual([]);
        },
      };
    },

    async push() {
      const registry = await startRegistry();
      onTestFinished(() => registry.stop());
      const [image, destination] = [await busyboxImage(), `${registry.address}/pushed:1`];
      await node.pull(image);
      return {
        submit: (key) => node.api.pushImage({ image, destination, ...key }),
        check: async ({ image }) =>
          expect((await node.pull(destination)).digest).toBe(image.digest),
      };
    },

    async export_capsule() {
      const { instanceId: source, life } = await running();
      return {
        submit: (key) => node.api.exportCapsule({ source, ...key }),
        async check({ capsuleId }) {
          await expectRunningOn(source, life);
          expect(capsuleFolders()).toHaveLength(1);
          await node.done(node.api.deleteCapsule({ capsuleId, ...key() }));
        },
      };
    },

    async import_capsule() {
      const { life, capsuleId } = await exported();
      const { manifest } = await node.api.getCapsule({ capsuleId });
      return {
        submit: (key) => node.api.importCapsule({ manifest, ...key }),
        async check({ instanceId }) {
          await node.resume(instanceId, { requireMemory: true });
          await expectRunningOn(instanceId, life);
          await node.done(node.api.deleteCapsule({ capsuleId, ...key() }));
        },
      };
    },

    async delete_capsule() {
      const { capsuleId } = await exported();
      return {
        submit: (key) => node.api.deleteCapsule({ capsuleId, ...key }),
        check: async () =>
          expect([(await node.api.listCapsules({})).capsules, capsuleFolders()]).toEqual([[], []]),
      };
    },

    create_volume: async () => ({
      submit: (key) => node.api.createVolume({ ...newVolume, ...key }),
      async check() {
        const mounts = [{ source: { case: "volume", value: "data" }, path: "/data" }];
        const id = await node.run(await busyboxImage(), { resources, mounts });
        await node.sh(id, "touch /data/a");
        await node.destroy(id);
        await node.done(node.api.deleteVolume({ name: "data", ...key() }));
      },
    }),

    async delete_volume() {
      await node.done(node.api.createVolume({ ...newVolume, ...key() }));
      expect(volumeFolders()).toHaveLength(1);
      return {
        submit: (key) => node.api.deleteVolume({ name: "data", ...key }),
        check: async () =>
          expect([(await node.api.listVolumes({})).volumes, volumeFolders()]).toEqual([[], []]),
      };
    },

    async delete_template() {
      const { instanceId: source } = await running();
      await node.done(node.api.createTemplate({ name: "base", source, replace: true, ...key() }));
      return {
        submit: (key) => node.api.deleteTemplate({ name: "base", ...key }),
        // That its files are gone is part of the check for orphans.
        check: async () => expect(await templates()).toEqual([]),
      };
    },

    async delete_snapshot() {
      const { instanceId, life } = await running();
      const { snapshotId } = await node.pause(instanceId);
      return {
        submit: (key) => node.api.deleteSnapshot({ snapshotId, ...key }),
        async check() {
          expect(await node.snapshots(instanceId)).toEqual([]);
          await node.resume(instanceId);
          expect(await livesOf(node, instanceId)).toEqual([life, NEW_LIFE]);
        },
      };
    },

    async destroy(step) {
      const { instanceId } = await running();
      const keepSnapshots = step === "keep-paused-state";
      if (can.memorySnapshot) await capture(node, instanceId);
      if (keepSnapshots) await node.pause(instanceId);
      return {
        submit: (key) => node.api.destroyInstance({ instanceId, keepSnapshots, ...key }),
        async check() {
          const kept = await node.snapshots(instanceId);
          expect(kept).toHaveLength(keepSnapshots && can.memorySnapshot ? 2 : 0);
          for (const { snapshotId } of kept) await node.deleteSnapshot(snapshotId);
          await expect
            .poll(() => heldElsewhere(settings, instanceId), { timeout: 30_000 })
            .toEqual([]);
        },
      };
    },
  };

  /** The state that each verb leaves when it is finished, and when it is undone. */
  const OUTCOMES: Record<string, State[]> = {
    create: [State.CREATED],
    start: [State.RUNNING],
    run: [State.RUNNING],
    stop: [State.STOPPED],
    pause: [State.PAUSED, State.RUNNING],
    resume: [State.RUNNING, State.PAUSED],
    checkpoint: [State.RUNNING, State.RUNNING],
    create_snapshot: Array(2).fill(can.liveCheckpoint ? State.RUNNING : State.PAUSED),
    fork: [State.RUNNING],
    capture: [State.RUNNING, State.DESTROYED],
    build_template: [State.DESTROYED],
    resize: [State.RUNNING],
    grow: [State.RUNNING],
    commit: [State.RUNNING],
    export_capsule: [State.RUNNING],
    import_capsule: [State.PAUSED],
    delete_snapshot: [State.PAUSED],
    destroy: [State.DESTROYED],
  };

  const moments = MOMENTS.filter(([when, kind, step]) => {
    if (!IS_FULL && !USUAL_CRASHES[runtime].test(`${when} ${kind} ${step}`)) return false;
    const is = (steps: RegExp) => steps.test(`${kind} ${step}`);
    if (!can.memorySnapshot && is(NEEDS_MEMORY)) return false;
    if (!can.liveCheckpoint && is(NEEDS_CHECKPOINT)) return false;
    if (!can.cowFork && !can.fullCopyFork && is(NEEDS_FORK)) return false;
    return runtime === "runsc" || !(is(ONLY_IMAGES) || is(NEEDS_RUNSC));
  });
  test.each(moments)("the node is killed %s %s's step %s", async (when, kind, step) => {
    const { submit, check } = await scenarios[kind](step);
    const sameKey = key();
    const operation = await crashAt(node, `${when} ${kind} ${step}`, () => submit(sameKey));

    const names = operation.steps.map(({ name }) => name);
    const { pointOfNoReturn = "" } = allVerbs.find((verb) => verb.kind === kind) ?? {};
    // The operation here is the fork's, which fails with its capture.
    const isDone = kind !== "capture" && names.indexOf(step) > names.indexOf(pointOfNoReturn);
    expect(operation.error?.message ?? "").toMatch(isDone ? /^$/ : /undone. Try again/);
    expect(operation.state).toBe(isDone ? OperationState.DONE : OperationState.FAILED);
    if (operation.instanceId) {
      expect(await stateOf(operation.instanceId)).toBe(OUTCOMES[kind][isDone ? 0 : 1]);
    }
    await expectNoOrphans(node, settings);
    await check(operation, isDone);
  });

  const within = PAGE_STORE_MOMENTS.filter(([when]) => IS_FULL || when === "after");
  test.each(runtime === "runsc" ? within : [])(
    "the node is killed %s %s in the step %s",
    async (when, change, step) => {
      const { submit, check } = await (step === "restore" ? expanding() : collecting(step));
      const sameKey = key();
      const operation = await crashAt(node, `${when} ${change}`, () => submit(sameKey));
      expect(operation.state).toBe(OperationState.DONE);
      await expectNoOrphans(node, settings);
      await check(operation, true);
    },
  );

  // The sandbox is prepared by then, and has not been told to go.
  const aroundMark = IS_FULL ? ["before", "after"] : runtime === "runsc" ? ["after"] : [];
  test.each(can.memorySnapshot ? aroundMark : [])(
    "the node is killed %s marking the memory as used",
    async (when) => {
      const { submit, check } = await scenarios.resume("restore");
      const sameKey = key();
      const operation = await crashAt(node, `${when} marking memory`, () => submit(sameKey));
      expect(operation).toMatchObject({ state: OperationState.DONE, degraded: "" });
      await expectNoOrphans(node, settings);
      await check(operation, true);
    },
  );

  const inStandby = STANDBY_MOMENTS.filter(({ isGvisors, isUsual }) =>
    runtime === "runsc" ? IS_FULL || isUsual : IS_FULL && can.standby && !isGvisors,
  );
  test.each(inStandby)(
    "the node is killed $moment in a $kind with standby",
    async ({ moment, kind, from }) => {
      const { instanceId, life } = await running();
      await node.update(instanceId, { standbySeconds: 3600 });
      if (kind === "resume") await node.pause(instanceId);
      const target = { case: "instanceId", value: instanceId } as const;
      const request = { instanceId, target, requireMemory: true, ...key() };
      const operation = await crashAt(node, moment, () => node.api[`${kind}Instance`](request));
      expect(operation.error?.message ?? "").toMatch(from ? /^$/ : /undone. Try again/);
      await expectNoOrphans(node, settings);
      if (from) {
        const wake = kind === "resume" ? operation : await node.resume(instanceId);
        expect(wake).toMatchObject({ wakeKind: from, degraded: "" });
      }
      await expectRunningOn(instanceId, life);
      expect(await node.sh(instanceId, "grep -c post /hooks")).toBe("1");
    },
  );

  async function expanding(): Promise<Scenario> {
    const { instanceId: value, life } = await running();
    await node.pause(value);
    await node.gc();
    const request = { target: { case: "instanceId", value }, requireMemory: true } as const;
    return {
      submit: (key) => node.api.resumeInstance({ ...request, ...key }),
      check: () => expectRunningOn(value, life),
    };
  }
});
