import { Code } from "@connectrpc/connect";
import { ulid } from "ulid";
import { afterEach, expect, onTestFinished, test } from "vitest";
import { SCHEMA_VERSION } from "../../src/capsules/manifest.js";
import {
  CapsuleStorage,
  ErrorDetailSchema,
  ErrorReason,
  ErrorReasonSchema,
  EventType,
  OperationState,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { startEngine } from "../support/docker.js";
import { eventually, key } from "../support/driver.js";
import { nodeForFile, nodeForTest } from "../support/fixtures.js";
import { GATED_CAPTURE } from "../support/gate.js";
import { busyboxImage } from "../support/images.js";
import { rekey } from "../support/journal.js";
import { errorOf, expectStatus } from "../support/reasons.js";
import { runSession, SESSION } from "../support/session.js";

const node = await nodeForFile();
const image = await busyboxImage();
const create = (spec = {}, request = {}) => node.create(image, { ...SESSION, ...spec }, request);

afterEach(() => node.destroyAll());

type Case = (reason: { number: ErrorReason }) => Promise<void>;

const status =
  (code: Code, raise: () => Promise<unknown>): Case =>
  ({ number }) =>
    expectStatus(raise(), code, number);

/** The contract has no reason for these, and so they have no trailer. */
const missing =
  (raise: () => Promise<unknown>): Case =>
  async ({ number }) => {
    const error = await errorOf(raise());
    expect([error.code, error.metadata.has("barista-reason")]).toEqual([Code.NotFound, false]);
    expect(error.findDetails(ErrorDetailSchema)).toMatchObject([{ reason: number }]);
  };

async function paused(request = {}) {
  const id = await runSession(node);
  return { id, snapshotId: (await node.pause(id, request)).snapshotId };
}

const CASES: Record<string, Case> = {
  async UNSPECIFIED() {
    const error = await errorOf(node.api.getOperation({ opId: ulid() }));
    expect([error.code, error.metadata.has("barista-reason")]).toEqual([Code.NotFound, false]);
    expect(error.findDetails(ErrorDetailSchema)).toEqual([]);
  },

  INVALID_SPEC: status(Code.InvalidArgument, () => create({ instanceId: "x" })),

  // Only a fetch can tell, so this reason is always an operation's.
  async TEMPLATE_NOT_FOUND({ number }) {
    const pull = node.api.pullImage({ image: `oci:${node.dir}/nothing:latest`, ...key() });
    expect(await node.settle(pull)).toMatchObject({
      state: OperationState.FAILED,
      error: { reason: number, message: expect.stringContaining("nothing") },
    });
  },

  BUNDLE_MISMATCH: status(Code.FailedPrecondition, async () =>
    create({ template: { oci: await node.pull(image), runtimeBundleRef: "another" } }),
  ),

  CPU_CLASS_MISMATCH: status(Code.FailedPrecondition, async () => {
    const { id, snapshotId } = await paused();
    await rekey(node, { [snapshotId]: { cpuClass: "cpu-of-another-host" } });
    await node.resume(id, { requireMemory: true });
  }),

  CAPABILITY_MISSING: status(Code.FailedPrecondition, () =>
    create({}, { requireHardwareIsolation: true }),
  ),

  CONCURRENT_OPERATION: status(Code.FailedPrecondition, async () => {
    const instanceId = await runSession(node, { hooks: GATED_CAPTURE });
    await node.api.pauseInstance({ instanceId, ...key() });
    await node.checkpoint(instanceId);
  }),

  GUEST_UNREACHABLE: status(Code.FailedPrecondition, async () => node.sh(await create(), "true")),

  // A hook never fails its operation, so this reason is always a degradation.
  async HOOK_TIMEOUT() {
    const hooks = { postRestoreCmd: ["sleep", "1000"], postRestoreTimeoutMs: 100 };
    const checkpoint = await node.checkpoint(await runSession(node, { hooks }));
    expect(checkpoint.degraded).toMatch(/^HOOK_TIMEOUT: post_restore_cmd /);
    const events = await node.eventsOf(checkpoint);
    expect(events.filter(({ type }) => type === EventType.DEGRADATION)).toMatchObject([
      { message: checkpoint.degraded },
    ]);
  },

  RESOURCES_EXHAUSTED: status(Code.ResourceExhausted, async () => {
    const { totalResources } = await node.api.getNodeInfo({});
    await create({ resources: { memMib: totalResources.memMib + 1n } });
  }),

  SNAPSHOT_INVALIDATED: status(Code.FailedPrecondition, async () => {
    const { id } = await paused({ keepMemory: false });
    await node.resume(id, { requireMemory: true });
  }),

  SUBSTRATE_UNAVAILABLE: status(Code.Unavailable, async () => {
    const engine = await startEngine();
    onTestFinished(() => engine.close());
    const stranded = await nodeForTest({ runtimes: ["fake"], env: engine.env });
    const spec = { instanceId: ulid(), template: { oci: await stranded.pull(image) } };
    await engine.stop();
    await stranded.api.createInstance({ spec, ...key() });
  }),

  CURSOR_TOO_OLD: status(Code.FailedPrecondition, async () => {
    const brief = await nodeForTest({ args: ["--event-retention", "1s"] });
    await brief.pull(image);
    await eventually(() => brief.events("", () => true).then(() => false));
  }),

  SNAPSHOT_NAME_CONFLICT: status(Code.AlreadyExists, async () => {
    const { id } = await paused();
    await node.snapshot(id, "twice");
    await node.snapshot(id, "twice");
  }),

  FORK_MODE_UNAVAILABLE: status(Code.FailedPrecondition, async () =>
    node.fork("", { sourceInstanceId: await runSession(node), requireCow: true }),
  ),

  CAPSULE_VERIFICATION_FAILED: status(Code.DataLoss, () =>
    node.api.importCapsule({ manifest: { schemaVersion: SCHEMA_VERSION }, ...key() }),
  ),

  CAPSULE_INCOMPATIBLE: status(Code.FailedPrecondition, () =>
    node.api.importCapsule({ manifest: { schemaVersion: "a later one" }, ...key() }),
  ),

  CAPSULE_NOT_FOUND: status(Code.NotFound, () => node.api.getCapsule({ capsuleId: "nothing" })),

  OBJECT_STORE_UNAVAILABLE: status(Code.FailedPrecondition, async () =>
    node.api.exportCapsule({ source: await create(), tier: CapsuleStorage.OBJECT_STORE, ...key() }),
  ),

  INSTANCE_NOT_FOUND: missing(() => node.get("nobody")),

  SNAPSHOT_NOT_FOUND: missing(() => node.deleteSnapshot("nothing")),

  NODE_DRAINING: status(Code.ResourceExhausted, async () => {
    const instanceId = await runSession(node);
    await node.update(instanceId, { wakeOnUse: true });
    await node.api.drainNode({});
    await node.sh(instanceId, "true");
  }),

  NOT_READY: status(Code.FailedPrecondition, async () =>
    node.api.waitUntilReady({ instanceId: await create() }),
  ),

  READY_TIMEOUT: status(Code.DeadlineExceeded, async () => {
    const instanceId = await create({ process: { ...SESSION.process, readyCmd: ["false"] } });
    await node.start(instanceId);
    await node.api.waitUntilReady({ instanceId, timeoutMs: 1 });
  }),
};

// These take a fleet: test/fleet/faults.test.ts raises the first two, and test/model/ownership.test.ts the third.
const OF_A_FLEET = [
  ErrorReason.FLEET_UNAVAILABLE,
  ErrorReason.INSTANCE_HELD,
  ErrorReason.EPOCH_REVOKED,
];
const REASONS = ErrorReasonSchema.values.filter(({ number }) => !OF_A_FLEET.includes(number));

test.each(REASONS.map((reason) => [reason.localName, reason] as const))(
  "%s reaches the client",
  async (name, reason) => {
    expect(CASES, "A new reason needs a case that raises it.").toHaveProperty(name);
    await CASES[name](reason);
  },
);
