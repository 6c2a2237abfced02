// A resume runs an instance's pause. A rollback is a resume that first makes a copy of another
// snapshot the pause.

import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { BaristaError, invalid } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import type { Transition } from "../../core/states.js";
import type { Admission } from "../../engine/verb.js";
import type {
  PauseInstanceRequestSchema,
  ResumeInstanceRequest,
  StopInstanceRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  ErrorReason,
  InstanceState,
  ResumeInstanceRequestSchema,
  SnapshotOrigin,
  WakeKind,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord } from "../../journal/records.js";
import { idOf } from "../../journal/records.js";
import type { Addresses } from "../addresses.js";
import type { Capacity } from "../admission/capacity.js";
import { checkVolumesAreFree } from "../admission/mounts.js";
import { requireRestorable } from "../admission/restorable.js";
import { findListed, noSnapshot } from "../admission/snapshot-names.js";
import { begin, claim, enter, setReady } from "../admission/transitions.js";
import type { Host } from "../host.js";
import type { Sandboxes } from "../sandboxes.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import { hasMemory } from "../snapshot-catalog.js";
import type { Standbys } from "../standbys.js";
import type { Capturer } from "../steps/capture.js";
import type { Copies } from "../steps/copies.js";
import { postRestoreStep, thaw } from "../steps/hooks.js";
import type { Restorer } from "../steps/restore.js";
import { coldBootStep } from "../steps/restore.js";
import type { Run, Verb } from "../verb.js";
import { defineVerb } from "../verb.js";

type ResumeRun = Run<ResumeInstanceRequest>;

interface Needs {
  host: Host;
  sandboxes: Sandboxes;
  standbys: Standbys;
  capacity: Capacity;
  addresses: Addresses;
  catalog: SnapshotCatalog;
  copies: Copies;
  capturer: Capturer;
  restorer: Restorer;
  pause: Verb<typeof PauseInstanceRequestSchema>;
  stop: Verb<typeof StopInstanceRequestSchema>;
}

const STOP_GRACE_SECONDS = 10;

const rollsBack = (_: unknown, { draft }: Admission) => draft.notes.workingCopyId !== "";

export function resumeVerb(needs: Needs) {
  const { host, sandboxes, capacity, addresses, catalog, copies, capturer, restorer } = needs;
  const targetOf = ({ request }: ResumeRun) => catalog.get(request.target.value ?? "");

  function admit(request: ResumeInstanceRequest, admission: Admission): void {
    const { tx, draft } = admission;
    const { target, requireMemory, fromAnyState } = request;
    if (!target.value) throw invalid("Name the instance or the snapshot to resume.");
    const named = target.case === "snapshotId" ? findListed(tx.read, target.value) : undefined;
    if (target.case === "snapshotId" && !named) throw noSnapshot(target.value);
    if (named) target.value = named.snapshot.snapshotId;
    const record = claim(admission, named?.snapshot.instanceId ?? target.value);
    const { state, stopReason } = record.instance;
    const checkMemory = () => {
      const manifest = named ?? tx.read.findSnapshot(record.pauseSnapshotId);
      if (requireMemory) requireRestorable(host, sandboxes.runtimeOf(record), record, manifest);
    };

    // An instance keeps what it writes while it has memory, and only its own pause has a view of what it reads.
    const checkVolumes = () => {
      const { project, spec } = record.instance;
      const wanted = spec.mounts.filter((it) => it.readOnly || state === InstanceState.STOPPED);
      checkVolumesAreFree(tx.read.of(project), spec.instanceId, wanted);
    };

    let transition: Transition = "resume";
    if (named && named.snapshot.origin !== SnapshotOrigin.PAUSE) {
      transition = "roll back";
      checkVolumes();
      if (fromAnyState) {
        checkMemory();
        bringToRest(admission, record);
      }
      Object.assign(draft.notes, { snapshotId: newId(), workingCopyId: newId(), stopReason });
      draft.notes.rollbackSnapshotId = named.snapshot.snapshotId;
    } else if (fromAnyState && state === InstanceState.RUNNING) {
      const message = "The instance runs, but its last resume could not restore the memory.";
      if (requireMemory && record.wokeWithoutMemory)
        throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
      admission.skip();
      return;
    }
    const waking = begin(admission, transition);
    if (!hasMemory(tx.read.findSnapshot(record.pauseSnapshotId))) checkVolumes();
    capacity.admit(waking);
    addresses.assign(tx, waking);
    // The restore step corrects this if the standby fails.
    if (transition === "resume" && needs.standbys.of(idOf(record)))
      draft.operation.wakeKind = WakeKind.STANDBY;
    checkMemory();
  }

  /** A pause comes before a rollback, so that the displaced state has its memory too. */
  function bringToRest(admission: Admission, record: InstanceRecord): void {
    const instanceId = idOf(record);
    if (record.instance.state === InstanceState.RUNNING)
      admission.runFirst(needs.pause, { instanceId, standbySeconds: 0 });
    if (record.instance.state !== InstanceState.FAILED) return;
    // Its pause may have run already, or may be all that it has. Only a resume can tell.
    if (record.pauseSnapshotId)
      admission.runFirst(resume, { target: { case: "instanceId", value: instanceId } });
    admission.runFirst(needs.stop, { instanceId, graceSeconds: STOP_GRACE_SECONDS });
  }

  /** Makes every copy that a rollback needs, and changes nothing. A full disk therefore costs nothing. */
  async function stage(run: ResumeRun): Promise<void> {
    const { files } = catalog;
    const { requireMemory } = run.request;
    const { workingCopyId } = run.notes;
    const target = targetOf(run);
    const { snapshotId } = target.snapshot;
    await files.check(snapshotId, "disk", "quick");
    if (requireMemory) await files.check(snapshotId, "memory", "quick");

    await run.target.release();
    const displaced = await capturer.copyAtRest(run, SnapshotOrigin.DISPLACED);
    if (hasMemory(target)) await files.copy(snapshotId, workingCopyId, "memory", run.signal);
    await copies.copyDisk(run, snapshotId, workingCopyId);
    if (requireMemory) await copies.expandMemory(run, workingCopyId);

    await catalog.insert(run, displaced);
    run.operation.snapshotId = displaced.snapshot.snapshotId;
    run.store((tx) => {
      // From here on, no failure can pair the old memory with the other disk.
      catalog.dropPause(run, tx);
      catalog.pruneAutomatic(run, tx, snapshotId);
    });
  }

  async function rollBack(run: ResumeRun): Promise<void> {
    const { workingCopyId, rollbackSnapshotId } = run.notes;
    await restorer.takeWorkingCopy(run, targetOf(run), workingCopyId);
    run.store((tx) => {
      const rolledBackAt = timestampFromMs(tx.nowMs);
      Object.assign(tx.edit(run.target.id), { rollbackSnapshotId, rolledBackAt });
    });
  }

  async function undo(run: ResumeRun, error: BaristaError): Promise<void> {
    const { operation, notes, stored } = run;
    const isUnchanged = operation.currentStep === "stage";
    operation.wakeKind = WakeKind.UNSPECIFIED;
    // This comes first, so that it is said even if the cleaning up fails.
    if (isUnchanged) operation.snapshotId = "";
    else if (notes.workingCopyId)
      run.degrade(`the state before the rollback is in snapshot ${notes.snapshotId}`);
    await catalog.removeLeftovers(run);
    if (isUnchanged)
      return run.store((tx) => enter(tx, stored, stored.fromState, notes.stopReason));
    const state = await stateAfterFailure(run);
    if (state === InstanceState.RUNNING) await thaw(run, "resume");
    const stopReason = state === InstanceState.STOPPED ? { detail: error.message } : undefined;
    run.store((tx) => {
      if (state !== InstanceState.PAUSED) catalog.dropPause(run, tx);
      enter(tx, stored, state, stopReason);
    });
  }

  /** Memory that runs is never taken down. */
  async function stateAfterFailure(run: Run): Promise<InstanceState> {
    const hasRun = await restorer.hasMemoryRun(run);
    if (hasRun && (await run.target.isAlive())) return InstanceState.RUNNING;
    await run.target.release();
    return (run.target.record.pauseSnapshotId || run.notes.isUntouched) && !hasRun
      ? InstanceState.PAUSED
      : InstanceState.STOPPED;
  }

  const resume: Verb<typeof ResumeInstanceRequestSchema> = defineVerb({
    kind: "resume",
    request: ResumeInstanceRequestSchema,
    admit,
    steps: [
      { name: "stage", isPlanned: rollsBack, run: stage },
      { name: "roll-back", isPlanned: rollsBack, run: rollBack },
      { name: "restore", run: async (run) => void (await restorer.restore(run)) },
      postRestoreStep("resume"),
      coldBootStep,
    ],
    pointOfNoReturn: "stage",
    finish(run, tx) {
      catalog.dropPause(run, tx);
      tx.edit(run.target.id).inheritedToken = "";
      enter(tx, run.stored, InstanceState.RUNNING);
      if (run.notes.staysReady) setReady(tx, run.target.id, true, run.operation.opId);
    },
    undo,
  });
  return resume;
}
