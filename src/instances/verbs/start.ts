import {
  InstanceState,
  StartInstanceRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { ImageStore } from "../../images/image-store.js";
import type { Journal } from "../../journal/journal.js";
import type { OperationRecord } from "../../journal/records.js";
import type { Addresses } from "../addresses.js";
import type { Capacity } from "../admission/capacity.js";
import { checkVolumesAreFree } from "../admission/mounts.js";
import { begin, claim, enter } from "../admission/transitions.js";
import { coldBoot, planBoot } from "../steps/boot.js";
import { thaw } from "../steps/hooks.js";
import { fetchImageStep, makeDisk } from "../steps/provision.js";
import type { Teardown } from "../steps/teardown.js";
import type { Run } from "../verb.js";
import { defineVerb } from "../verb.js";

interface Needs {
  journal: Journal;
  capacity: Capacity;
  addresses: Addresses;
  teardown: Teardown;
  images: Pick<ImageStore, "get" | "pull">;
}

export function startVerb({ journal, capacity, addresses, teardown, images }: Needs) {
  async function provision(run: Run): Promise<void> {
    const { target, stored } = run;
    // A node may have died while it read the stopped instance's files, in a sandbox without the workload.
    if (stored.fromState === InstanceState.STOPPED) await target.release();
    if (run.notes.finishesRelease) await teardown.release(run);
    await Promise.all([makeDisk(run), addresses.updateFirewall(), capacity.tryAdjustReserve()]);
    // A standby that a failed resume has left holds the pause's memory, which only a resume may run.
    const mayHaveSandbox = stored.fromState === InstanceState.FAILED;
    if (mayHaveSandbox && target.runtime.standby && (await target.snapshots.neverRan(target.id)))
      await target.release();
    // A FAILED instance may still have its sandbox, frozen or not. The start then keeps it.
    if (!mayHaveSandbox || !(await target.isAlive())) return planBoot(run);
    await thaw(run, "failed-pause");
    // The sandbox is adopted here, because a boot step that fails would release it.
    await coldBoot(run);
    run.replan();
  }

  return defineVerb({
    kind: "start",
    request: StartInstanceRequestSchema,

    admit({ instanceId, fromAnyState }, admission) {
      const { state, failedOpId, stopReason } = claim(admission, instanceId).instance;
      if (fromAnyState && state === InstanceState.RUNNING) return admission.skip();
      const failed = admission.tx.read.findOperation(failedOpId);
      admission.draft.notes.finishesRelease = !!failed && owesRelease(failed);
      if (state === InstanceState.STOPPED) admission.draft.notes.stopReason = stopReason;
      const record = begin(admission, "start");
      const { project, spec } = record.instance;
      checkVolumesAreFree(admission.tx.read.of(project), spec.instanceId, spec.mounts);
      capacity.admit(record);
      addresses.assign(admission.tx, record);
    },

    steps: [
      fetchImageStep({ journal, images }),
      { name: "provision", run: provision },
      { name: "boot", run: coldBoot },
    ],

    finish: (run, tx) => enter(tx, run.stored, InstanceState.RUNNING),

    async undo(run) {
      const { stored, notes } = run;
      if (notes.isUntouched)
        return run.store((tx) => enter(tx, stored, stored.fromState, notes.stopReason));
      // Before the boot, any sandbox is one that survived, and the next try may still save it.
      if (run.operation.currentStep === "boot") await run.target.release();
      run.store((tx) => enter(tx, stored, InstanceState.FAILED));
    },
  });
}

/** Whether any sandbox that this failed operation has left is without its workload. */
function owesRelease({ operation, fromState, notes }: OperationRecord): boolean {
  const wasStopped = operation.kind === "start" && fromState === InstanceState.STOPPED;
  return wasStopped || operation.currentStep === "release" || notes.finishesRelease;
}
