// A fork makes an instance as if it had been paused when its source was, and then resumes it.

import { BaristaError } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import type { Admission } from "../../engine/verb.js";
import type { ForkInstanceRequest } from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  ErrorReason,
  EventType,
  ForkInstanceRequestSchema,
  ForkMode,
  InstanceState,
  WakeKind,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { idOf, wipeSecrets } from "../../journal/records.js";
import type { Transaction } from "../../journal/transaction.js";
import type { LogStore } from "../../logs/log-store.js";
import { checkQuota } from "../../projects/quotas.js";
import type { Addresses } from "../addresses.js";
import type { Capacity } from "../admission/capacity.js";
import { forkRecord } from "../admission/fork-spec.js";
import { checkVolumesAreFree } from "../admission/mounts.js";
import { requireRestorable } from "../admission/restorable.js";
import { awaitsColdBoot, grownResources, setResources } from "../admission/sizes.js";
import { takeSource } from "../admission/source.js";
import { checkCanEnforce } from "../admission/spec-checks.js";
import { enter } from "../admission/transitions.js";
import type { Host } from "../host.js";
import { reportIfUntrusting } from "../mediator.js";
import type { Sandboxes } from "../sandboxes.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import { hasMemory } from "../snapshot-catalog.js";
import type { Copies } from "../steps/copies.js";
import { postRestoreStep } from "../steps/hooks.js";
import type { Restorer } from "../steps/restore.js";
import { coldBootStep } from "../steps/restore.js";
import type { Run, Step } from "../verb.js";
import { defineVerb } from "../verb.js";

type ForkRun = Run<ForkInstanceRequest>;

interface Needs {
  host: Host;
  sandboxes: Sandboxes;
  capacity: Capacity;
  addresses: Addresses;
  catalog: SnapshotCatalog;
  copies: Copies;
  restorer: Restorer;
  logs: Pick<LogStore, "skipEarlierOutput" | "remove">;
  captureSource: Step;
}

export function forkVerb(needs: Needs) {
  const { host, sandboxes, capacity, addresses, catalog, copies, restorer, logs } = needs;

  function admit(request: ForkInstanceRequest, admission: Admission): void {
    const { tx, draft } = admission;
    const source = takeSource(admission, sandboxes, request, "fork");
    const runtime = sandboxes.runtimeOf(source.content);
    if (request.requireCow && !runtime.capabilities.cowFork) {
      throw noCow(`The ${runtime.name} runtime gives each fork a full copy of the memory.`);
    }
    if (source.manifest && request.requireMemory)
      requireRestorable(host, runtime, source.content, source.manifest);

    const record = forkRecord(source, request, tx, draft.caller);
    const grown = grownResources(record.instance.resources, request.resources, runtime, host);
    if (grown) setResources(record, grown);
    const { spec, project, resources } = record.instance;
    checkCanEnforce(spec, runtime);
    checkVolumesAreFree(tx.read.of(project), idOf(record), spec.mounts);
    checkQuota(tx.read, project, "instances", 1);
    checkQuota(tx.read, project, "diskMib", resources.diskMib);
    capacity.admit(record);
    addresses.assign(tx, record);
    tx.addInstance(record);
    draft.operation.instanceId = idOf(record);
    draft.notes.workingCopyId = newId();
    enter(tx, draft, InstanceState.STARTING);
    const { instanceId, opId } = draft.operation;
    tx.emit({
      type: EventType.LINEAGE_RECORDED,
      instanceId,
      opId,
      message: `forked from instance ${source.parentId}`,
    });
    reportIfUntrusting(tx, record, request.network);
  }

  async function copy(run: ForkRun): Promise<void> {
    const { files } = catalog;
    const { sourceSnapshotId, workingCopyId, capture } = run.notes;
    const source = catalog.get(sourceSnapshotId);
    if (hasMemory(source)) {
      // Expanded where it is, the memory serves every further fork too. The restore reports a failure.
      await copies.expandMemory(run, sourceSnapshotId).catch(() => {});
      await files.copy(sourceSnapshotId, workingCopyId, "memory", run.signal);
    }
    // A snapshot that was taken for this fork alone gives up its disk, which saves a copy.
    if (!capture) {
      await files.check(sourceSnapshotId, "disk", "quick");
      await copies.copyDisk(run, sourceSnapshotId, workingCopyId);
    }
    await restorer.takeWorkingCopy(run, source, capture ? sourceSnapshotId : workingCopyId);
    await logs.skipEarlierOutput(run.target.id);
  }

  async function restore(run: ForkRun): Promise<void> {
    const started = await restorer.restore(run);
    const isShared = started?.sharesMemory;
    const awaited = started && awaitsColdBoot(run.target.record, run.target.runtime);
    if (awaited) run.degrade(awaited);
    if (run.request.requireCow && !isShared) throw noCow("The source has no memory to share.");
    run.operation.actualForkMode = isShared ? ForkMode.COW : ForkMode.FULL_COPY;
  }

  function letGoOfSnapshots(run: Run, tx: Transaction): void {
    catalog.dropPause(run, tx);
    catalog.release(run, tx, run.notes.sourceSnapshotId);
    run.afterwards.push(() => catalog.removeLeftovers(run));
  }

  return defineVerb({
    kind: "fork",
    request: ForkInstanceRequestSchema,
    admit,
    steps: [
      needs.captureSource,
      { name: "copy", run: copy },
      { name: "restore", run: restore },
      postRestoreStep("fork"),
      coldBootStep,
    ],

    finish(run, tx) {
      letGoOfSnapshots(run, tx);
      tx.edit(run.target.id).inheritedToken = "";
      enter(tx, run.stored, InstanceState.RUNNING);
    },

    /** The source has all that the fork had, so nothing of a failed one is worth keeping. */
    async undo(run) {
      run.operation.actualForkMode = ForkMode.UNSPECIFIED;
      run.operation.wakeKind = WakeKind.UNSPECIFIED;
      await run.target.destroy();
      run.afterwards.push(
        () => addresses.updateFirewall(),
        () => logs.remove(run.target.id),
      );
      catalog.eraseAfterwards(run);
      run.store((tx) => {
        letGoOfSnapshots(run, tx);
        wipeSecrets(tx.edit(run.target.id));
        enter(tx, run.stored, InstanceState.DESTROYING);
        enter(tx, run.stored, InstanceState.DESTROYED);
      });
    },
  });
}

function noCow(why: string): BaristaError {
  return new BaristaError(
    ErrorReason.FORK_MODE_UNAVAILABLE,
    `${why} Fork without requiring copy-on-write.`,
  );
}
