// One way to take a snapshot, under three names. The contract has a checkpoint, and a snapshot that may
// have a name and may be of a paused instance. A capture is for a fork or a template, and is not listed.

import type { MessageShape } from "@bufbuild/protobuf";
import { BaristaError } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import { checkName } from "../../core/names.js";
import { required } from "../../core/required.js";
import type { Admission } from "../../engine/verb.js";
import { CaptureRequestSchema } from "../../gen/barista/journal/v1/journal_pb.js";
import {
  CheckpointInstanceRequestSchema,
  CreateSnapshotRequestSchema,
  ErrorReason,
  InstanceState,
  SnapshotKind,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord, Manifest } from "../../journal/records.js";
import { idOf } from "../../journal/records.js";
import { checkDiskIsLeft } from "../../projects/quotas.js";
import { begin, claim, enter } from "../admission/transitions.js";
import type { OpenRequests } from "../open-requests.js";
import type { Sandboxes } from "../sandboxes.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import { amended, hasMemory } from "../snapshot-catalog.js";
import type { Standbys } from "../standbys.js";
import type { Capturer } from "../steps/capture.js";
import { isWorkloadsOwn, postRestoreStep, quiesceStep, wasRunning } from "../steps/hooks.js";
import type { Teardown } from "../steps/teardown.js";
import type { Engine, Run, Step, Verb } from "../verb.js";
import { defineVerb } from "../verb.js";

type Schema =
  | typeof CheckpointInstanceRequestSchema
  | typeof CreateSnapshotRequestSchema
  | typeof CaptureRequestSchema;
type Request = MessageShape<Schema>;

const { PAUSED, STOPPED, RUNNING } = InstanceState;

const nameIn = (request: Request) => ("name" in request ? request.name.toLowerCase() : "");
const isDiskOnly = ({ request }: Run<Request>) => "diskOnly" in request && request.diskOnly;
const isLive = (run: Run) => run.stored.fromState === RUNNING;

function originOf(run: Run): SnapshotOrigin {
  if (run.notes.isBackup) return SnapshotOrigin.BACKUP;
  return isWorkloadsOwn(run) ? SnapshotOrigin.WORKLOAD : SnapshotOrigin.REQUESTED;
}

interface Needs {
  sandboxes: Sandboxes;
  standbys: Standbys;
  catalog: SnapshotCatalog;
  capturer: Capturer;
  teardown: Teardown;
  requests: OpenRequests;
}

export function snapshotVerbs(needs: Needs) {
  const { sandboxes, standbys, catalog, capturer, teardown, requests } = needs;

  /** `restingStates` are those besides RUNNING in which the request takes the instance. */
  function admit(
    admission: Admission,
    idOrName: string,
    restingStates: InstanceState[],
  ): InstanceRecord {
    const record = admission.tx.read.instance(idOrName);
    const { name, capabilities } = sandboxes.runtimeOf(record);
    if (!capabilities.memorySnapshot) {
      const message = `The ${name} runtime takes no snapshots. Use one that has memory_snapshot in "barista node info".`;
      throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
    }
    checkDiskIsLeft(admission.tx.read, record.instance.project);
    claim(admission, idOrName);
    admission.draft.notes.snapshotId = newId();
    if (restingStates.includes(record.instance.state)) return record;
    if (!capabilities.liveCheckpoint) {
      const message = `The ${name} runtime cannot take a snapshot of a running instance. Pause it first.`;
      throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
    }
    return begin(admission, "checkpoint");
  }

  async function copyRunning(run: Run): Promise<void> {
    // A fork's log begins with what the node had not fetched when the memory was saved.
    await teardown.collectLogs(run);
    await capturer.copyRunning(run);
  }

  async function copyAtRest(run: Run<Request>): Promise<Manifest> {
    const { pause } = run.target;
    // A node may have died while it tidied up or read the instance's files, and left the disk mounted.
    if (!standbys.of(run.target.id)) await run.target.release();
    if (hasMemory(pause)) await catalog.files.check(pause.snapshot.snapshotId, "memory", "quick");
    else if (!isDiskOnly(run))
      run.degrade("the instance is at rest without its memory, so only the disk was kept");
    const manifest = await capturer.copyAtRest(run, SnapshotOrigin.REQUESTED);
    await dropSpoiledStandby(run);
    return manifest;
  }

  /** A sandbox that runs in its pause's very file cannot go on once a copy shares that. */
  async function dropSpoiledStandby({ target }: Run): Promise<void> {
    const standby = standbys.of(target.id);
    if (!standby) return;
    const folder = catalog.files.folder(standby.snapshotId, "memory");
    if (!(await target.runtime.standby?.isIntact(target.sandbox, folder))) await target.release();
  }

  async function seal(run: Run<Request>): Promise<void> {
    const origin = originOf(run);
    let manifest = await (isLive(run) ? capturer.sealRunning(run, origin) : copyAtRest(run));
    if (isDiskOnly(run)) {
      // Only a save has every runtime bring the disk to rest.
      await catalog.files.removeMemory(run.notes.snapshotId);
      manifest = amended(manifest, { kind: SnapshotKind.DISK_ONLY });
    }
    const isListed = run.operation.kind !== capture.kind;
    await catalog.insert(run, amended(manifest, { name: nameIn(run.request) }), isListed);
    if (isListed) run.operation.snapshotId = run.notes.snapshotId;
    if (isWorkloadsOwn(run)) run.store((tx) => catalog.pruneAutomatic(run, tx, "", [origin]));
    if (run.notes.isBackup) run.store((tx) => catalog.pruneAutomatic(run, tx, "", [origin], 1));
  }

  const shared = () =>
    ({
      steps: [
        quiesceStep(requests),
        { name: "capture", isPlanned: (_, admission) => wasRunning(admission), run: copyRunning },
        postRestoreStep("checkpoint", wasRunning),
        { name: "seal", run: seal },
      ],
      pointOfNoReturn: "seal",

      finish(run, tx) {
        if (isLive(run)) enter(tx, run.stored, RUNNING);
      },

      async undo(run, error) {
        if (isLive(run)) return capturer.abandon(run, error, "failed-checkpoint");
        run.operation.snapshotId = "";
        await catalog.removeLeftovers(run).catch(() => {});
      },
    }) satisfies Omit<Verb<Schema>, "kind" | "request">;

  const checkpoint = defineVerb({
    kind: "checkpoint",
    request: CheckpointInstanceRequestSchema,
    admit: ({ instanceId, fromAnyState }, admission) =>
      void admit(admission, instanceId, fromAnyState ? [PAUSED] : []),
    ...shared(),
  });

  const createSnapshot = defineVerb({
    kind: "create_snapshot",
    request: CreateSnapshotRequestSchema,
    admit(request, admission) {
      const name = nameIn(request);
      if (name) checkName(name, "a snapshot");
      const record = admit(
        admission,
        request.instanceId,
        request.fromAnyState ? [PAUSED, STOPPED] : [PAUSED],
      );
      const namesake = name && catalog.listOf(idOf(record)).find((it) => it.name === name);
      if (!namesake) return;
      const message = `The name "${name}" belongs to snapshot ${namesake.snapshotId}. Delete it, or choose another name.`;
      throw new BaristaError(ErrorReason.SNAPSHOT_NAME_CONFLICT, message);
    },
    ...shared(),
  });

  const capture: Verb<typeof CaptureRequestSchema> = defineVerb({
    kind: "capture",
    request: CaptureRequestSchema,
    admit({ instanceId, snapshotId, pauseSnapshotId }, admission) {
      const record = admit(admission, instanceId, [PAUSED, STOPPED]);
      admission.draft.notes.snapshotId = snapshotId;
      if (!pauseSnapshotId || pauseSnapshotId === record.pauseSnapshotId) return;
      const message = `Snapshot ${pauseSnapshotId} was a pause, and has been used up. Fork its instance.`;
      throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
    },
    ...shared(),
  });

  return { checkpoint, createSnapshot, capture };
}

/** The first step of a fork or a template that is made from an instance. */
export function captureSourceStep(
  engine: Engine,
  capture: Verb<typeof CaptureRequestSchema>,
): Step {
  return {
    name: "capture-source",
    isPlanned: (_, { draft }) => !!draft.notes.capture,
    // The capture is an operation of the source's, which takes its turn with whatever else that does.
    run: async (run) =>
      void (await engine.delegate(
        run,
        "the capture",
        capture,
        required(run.notes.capture, "a capture"),
      )),
  };
}
