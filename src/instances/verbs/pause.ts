import { BaristaError, invalid, messageOf } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import { milestone } from "../../core/milestones.js";
import { wrongState } from "../../core/states.js";
import type { PauseInstanceRequest } from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  ErrorReason,
  InstanceState,
  PauseInstanceRequestSchema,
  SnapshotKind,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../../journal/journal.js";
import type { InstanceRecord, Manifest } from "../../journal/records.js";
import { idOf } from "../../journal/records.js";
import type { RuntimeStandby } from "../../runtimes/runtime.js";
import type { Capacity } from "../admission/capacity.js";
import { begin, claim, enter } from "../admission/transitions.js";
import type { OpenRequests } from "../open-requests.js";
import type { Sandboxes } from "../sandboxes.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import { hasMemory } from "../snapshot-catalog.js";
import type { Standbys } from "../standbys.js";
import type { Capturer } from "../steps/capture.js";
import { flushGuest } from "../steps/guest-kernel.js";
import { quiesceStep } from "../steps/hooks.js";
import type { Teardown } from "../steps/teardown.js";
import type { Run } from "../verb.js";
import { defineVerb } from "../verb.js";

const DISK_ONLY_GRACE_MS = 2000;

type PauseRun = Run<PauseInstanceRequest>;

interface Needs {
  journal: Journal;
  sandboxes: Sandboxes;
  standbys: Standbys;
  capacity: Capacity;
  catalog: SnapshotCatalog;
  capturer: Capturer;
  teardown: Teardown;
  requests: OpenRequests;
}

export function pauseVerb(needs: Needs) {
  const { sandboxes, standbys, capacity, catalog, capturer, teardown, requests } = needs;

  async function save(run: PauseRun): Promise<void> {
    const kind = keepsMemory(run) ? SnapshotKind.MEMORY_AND_DISK : SnapshotKind.DISK_ONLY;
    const manifest = catalog.describe(run, kind, SnapshotOrigin.PAUSE);
    if (keepsMemory(run)) {
      await Promise.all([
        capacity.tryAdjustReserve(),
        teardown.collectLogs(run),
        flushGuest(run, "save"),
      ]);
      await capturer.saveMemory(run, "pause");
      await catalog.files.seal(manifest.snapshot, "memory");
      milestone("The memory is synced");
    } else if (run.request.keepMemory !== false) {
      run.degrade(
        `the ${run.target.runtime.name} runtime cannot keep memory, so only the disk was kept`,
      );
    }
    await catalog.insert(run, manifest);
    run.operation.snapshotId = run.notes.snapshotId;
    run.store((tx) => {
      tx.edit(run.target.id).pauseSnapshotId = run.notes.snapshotId;
    });
  }

  async function release(run: PauseRun): Promise<void> {
    if (!keepsMemory(run)) {
      await teardown.endWorkload(run, DISK_ONLY_GRACE_MS);
      return teardown.release(run);
    }
    const { target } = run;
    const { runtime } = target;
    catalog.files.oweChecksums(run.notes.snapshotId);
    if (wantsStandby(run)) {
      if (runtime.standby) return standBy(run, runtime.standby);
      run.degrade(`the ${runtime.name} runtime has no standby, so the next wake is from disk`);
    }
    if (!runtime.kill) return target.release();
    await runtime.kill(target.id);
    run.beforeNext.push(() => target.release());
  }

  function standBy(run: PauseRun, runtimeStandby: RuntimeStandby): void {
    const { target, request, clock } = run;
    const { snapshotId, staysReady } = run.notes;
    const askedSeconds = request.standbySeconds;
    standbys.add(target.record, { snapshotId, staysReady, askedSeconds, sinceMs: clock.now() });
    run.beforeNext.push(async () => {
      try {
        await runtimeStandby.keep(target.sandbox, catalog.files.folder(snapshotId, "memory"));
      } catch (error) {
        await target.release();
        const message = `the standby was not kept, so the next wake is from disk: ${messageOf(error)}`;
        await needs.journal.degrade(target.id, message);
      }
    });
  }

  return defineVerb({
    kind: "pause",
    request: PauseInstanceRequestSchema,

    admit(request, admission) {
      const { instanceId, keepMemory, requireMemory, fromAnyState } = request;
      const { tx, draft } = admission;
      if (requireMemory && keepMemory === false) {
        throw invalid("A pause cannot both require memory and keep only the disk. Choose one.");
      }
      if (request.standbySeconds && keepMemory === false) {
        throw invalid("A pause cannot both keep a standby and keep only the disk. Choose one.");
      }
      const record = claim(admission, instanceId);
      if (fromAnyState && record.instance.state === InstanceState.PAUSED) {
        checkSameKind(record, tx.read.findSnapshot(record.pauseSnapshotId), request);
        draft.operation.snapshotId = record.pauseSnapshotId;
        // The client wants it paused, also after a drain.
        if (record.resumeAtStart) tx.edit(idOf(record)).resumeAtStart = false;
        return admission.skip();
      }
      const runtime = sandboxes.runtimeOf(begin(admission, "pause"));
      if (requireMemory && !runtime.capabilities.memorySnapshot) {
        const message = `The ${runtime.name} runtime cannot keep memory. Pause without requiring it, to keep the disk.`;
        throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
      }
      draft.notes.snapshotId = newId();
      const { preSnapshot, postRestore } = record.bootstrap ?? {};
      const hasHooks = !!(preSnapshot?.cmd.length || postRestore?.cmd.length);
      draft.notes.staysReady = record.instance.ready && !hasHooks;
    },

    steps: [quiesceStep(requests), { name: "save", run: save }, { name: "release", run: release }],
    pointOfNoReturn: "save",

    finish: (run, tx) => enter(tx, run.stored, InstanceState.PAUSED),

    async undo(run, error) {
      if (run.operation.currentStep !== "release")
        return capturer.abandon(run, error, "failed-pause");
      // Saved memory is safe, and a resume or a sweep will release the frozen sandbox. A sandbox that
      // was not frozen may still be running.
      const state = keepsMemory(run) ? InstanceState.PAUSED : InstanceState.FAILED;
      // A resume would end the sandbox, and with it the cached writes that have found no room.
      if (!keepsMemory(run) && error.reason === ErrorReason.RESOURCES_EXHAUSTED) {
        run.operation.snapshotId = "";
        run.store((tx) => catalog.dropPause(run, tx));
      }
      run.store((tx) => enter(tx, run.stored, state));
    },
  });
}

/** An earlier pause counts only if it kept what this one asks for. */
function checkSameKind(
  { instance, pauseSnapshotId }: InstanceRecord,
  pause: Manifest | undefined,
  { keepMemory, requireMemory }: PauseInstanceRequest,
): void {
  if (hasMemory(pause) ? keepMemory !== false : !requireMemory) return;
  const advice = requireMemory
    ? "It was paused without its memory."
    : `It was paused with its memory, which "barista snapshot delete ${pauseSnapshotId}" drops.`;
  throw wrongState(instance, "pause", ErrorReason.INVALID_SPEC, advice);
}

/** A drain and a full disk pause an instance in order to be rid of its sandbox. */
function wantsStandby({ request, target: { record } }: PauseRun): boolean {
  const seconds = request.standbySeconds ?? record.instance.policy?.standbySeconds;
  return !!seconds && !record.resumeAtStart;
}

function keepsMemory({ request, target }: PauseRun): boolean {
  return request.keepMemory !== false && target.runtime.capabilities.memorySnapshot;
}
