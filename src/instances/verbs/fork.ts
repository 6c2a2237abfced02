import { once } from "node:events";
import { BaristaError, invalid } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import { required } from "../../core/required.js";
import { HOLDING_STATES, hasEnded, wrongState } from "../../core/states.js";
import {
  ErrorReason,
  EventType,
  type ForkInstanceRequest,
  ForkInstanceRequestSchema,
  ForkMode,
  InstanceState,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { idOf, type OperationRecord } from "../../journal/records.js";
import type { Runtime } from "../../runtimes/runtime.js";
import { offspringOf } from "../admission/fork-spec.js";
import type { Run } from "../run.js";
import { forgetSecrets } from "../secrets.js";
import {
  dropPauseSnapshot,
  hasMemory,
  removeUnlisted,
  snapshotWithId,
} from "../snapshot-records.js";
import { hasHook, runPostRestoreHook } from "../steps/hooks.js";
import { updateFirewall } from "../steps/provision.js";
import { checkKeys } from "../steps/restore.js";
import { takeWorkingCopy } from "../steps/rollback.js";
import { copySnapshotDisk, expandMemory } from "../steps/room.js";
import { coldBootInstead, refused, restore, restoreOrGiveUp } from "../steps/wake.js";
import { enter } from "../transitions.js";
import { defineVerb } from "../verb.js";
import { captureForFork } from "./checkpoint.js";

// A fork makes an instance as if it had been paused when its source was, and then resumes it.

/** The states of an instance that has something to fork, now or once its operation has ended. */
const FORKABLE = [...HOLDING_STATES, InstanceState.PAUSED, InstanceState.STOPPED];

export const fork = defineVerb({
  kind: "fork",
  request: ForkInstanceRequestSchema,

  admit(request, admission) {
    const { tx, draft, services } = admission;
    const { sourceSnapshotId, sourceInstanceId } = request;
    if (!sourceSnapshotId === !sourceInstanceId) {
      throw invalid("Name either the snapshot or the instance to fork.");
    }
    const named = sourceSnapshotId ? snapshotWithId(tx.read, sourceSnapshotId) : undefined;
    const parent = tx.read.instance(named?.instanceId ?? sourceInstanceId);
    checkCapability(services.sandboxes.runtimeOf(parent), request);
    // A pause has no disk of its own, so it is captured like the instance itself.
    const needsCapture = !named || named.origin === SnapshotOrigin.PAUSE;
    if (!parent.bootstrap || (needsCapture && !FORKABLE.includes(parent.instance.state))) {
      throw wrongState(parent.instance, "fork", ErrorReason.INVALID_SPEC);
    }
    try {
      if (named && request.requireMemory) checkKeys(services, parent, named);
    } catch (error) {
      throw refused(BaristaError.from(error));
    }

    const record = offspringOf(parent, request, admission);
    services.capacity.admit(record);
    tx.addInstance(record);
    const { operation, notes } = draft;
    operation.instanceId = idOf(record);
    notes.snapshotId = needsCapture ? newId() : "";
    notes.workingCopyId = newId();
    enter(tx, operation, InstanceState.STARTING);
    const { instanceId, opId } = operation;
    const message = `forked from instance ${idOf(parent)}`;
    tx.emit({ type: EventType.LINEAGE_RECORDED, instanceId, opId, message });
  },

  steps: [
    {
      name: "capture-source",
      isPlanned: (_, { draft }) => draft.notes.snapshotId !== "",
      run: captureSource,
    },
    { name: "copy", run: copy },
    {
      name: restore.name,
      async run(run) {
        noteMode(run, (await restoreOrGiveUp(run))?.sharesMemory);
      },
    },
    {
      name: "post-restore-hook",
      isPlanned: (_, admission) => hasHook(admission, "postRestore"),
      run: (run) => runPostRestoreHook(run, "fork"),
    },
    coldBootInstead,
  ],

  finish(run, tx) {
    dropPauseSnapshot(run, tx);
    tx.edit(run.instanceId).inheritedToken = "";
    run.afterwards.push(() => removeUnlisted(run));
    enter(tx, run.operation, InstanceState.RUNNING);
  },

  /** The source has all that the fork had, so nothing of a failed one is worth keeping. */
  async undo(run) {
    const { operation, services, instanceId } = run;
    operation.actualForkMode = ForkMode.UNSPECIFIED;
    services.sandboxes.closeChannel(instanceId);
    await run.runtime.destroy(instanceId);
    run.afterwards.push(
      () => removeUnlisted(run),
      () => updateFirewall(services),
    );
    run.store((tx) => {
      dropPauseSnapshot(run, tx);
      forgetSecrets(run, tx);
      enter(tx, operation, InstanceState.DESTROYING);
      enter(tx, operation, InstanceState.DESTROYED);
    });
  },
});

function checkCapability({ name, capabilities }: Runtime, { requireCow }: ForkInstanceRequest) {
  if (capabilities.cowFork) return;
  if (!capabilities.fullCopyFork) {
    const message = `The ${name} runtime cannot fork. Use one that has cow_fork or full_copy_fork in "barista node info".`;
    throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
  }
  if (requireCow) throw noCow(`The ${name} runtime gives each fork a full copy of the memory.`);
}

function noCow(why: string): BaristaError {
  const message = `${why} Fork without requiring copy-on-write.`;
  return new BaristaError(ErrorReason.FORK_MODE_UNAVAILABLE, message);
}

/** The capture is an operation of the parent's, which a repeat of this step finds by its key. */
async function captureSource(run: Run<ForkInstanceRequest>): Promise<void> {
  const { operation, failure, notes } = await captured(run);
  if (failure) throw new BaristaError(failure.reason, failure.message);
  if (operation.degraded) run.degrade(operation.degraded);
  run.operation.frozeWorkload = operation.frozeWorkload;
  run.operation.frozenMs = operation.frozenMs;
  run.notes.captured = notes.captured;
}

async function captured(run: Run<ForkInstanceRequest>): Promise<OperationRecord> {
  const { engine, services, signal } = run;
  const lineage = required(run.record.instance.lineage, "a fork's lineage");
  const instanceId = lineage.parentInstanceId;
  const { snapshotId } = run.notes;
  const request = { instanceId, snapshotId, pauseSnapshotId: lineage.sourceSnapshotId };
  const key = `the capture for ${run.operation.opId}`;
  for (;;) {
    const record = services.journal.read.operationWithKey(key);
    if (record && hasEnded(record.operation)) return record;
    if (!record) {
      signal.throwIfAborted();
      // Forks of one instance take turns, with each other and with whatever else it does.
      await engine.submit(captureForFork, request, { key }).catch((error) => {
        if (BaristaError.from(error).reason !== ErrorReason.CONCURRENT_OPERATION) throw error;
      });
    }
    // An operation can be read in the journal a moment before it is begun.
    await services.journal.commit(() => {});
    const idle = engine.idle(instanceId);
    // A destroy need not wait for the parent's other work, but must for a capture that is writing.
    if (services.journal.read.operationWithKey(key)) await idle;
    else if (!signal.aborted) await Promise.race([idle, once(signal, "abort")]);
  }
}

async function copy(run: Run<ForkInstanceRequest>): Promise<void> {
  const { services, notes, signal } = run;
  const { snapshots, journal } = services;
  const { workingCopyId } = notes;
  const source = notes.captured ?? snapshotWithId(journal.read, run.request.sourceSnapshotId);
  const { snapshotId } = source;
  if (hasMemory(source)) {
    // Expanded where it is, the memory serves every further fork too. The restore reports a failure.
    await expandMemory(run, snapshotId).catch(() => {});
    await snapshots.copy(snapshotId, workingCopyId, "memory", signal);
  }
  if (!notes.captured) {
    await copySnapshotDisk(run, snapshotId, workingCopyId);
    // The copy is checked, because the snapshot may have been deleted just before.
    await snapshots.check(workingCopyId, "disk", "quick").catch(async (error) => {
      await snapshots.check(snapshotId, "disk", "quick");
      throw error;
    });
  }
  await takeWorkingCopy(run, source, notes.captured ? snapshotId : workingCopyId);
  await updateFirewall(services);
}

function noteMode(run: Run<ForkInstanceRequest>, isShared = false): void {
  if (run.request.requireCow && !isShared) throw noCow("The source has no memory to share.");
  run.operation.actualForkMode = isShared ? ForkMode.COW : ForkMode.FULL_COPY;
}
