import {
  InstanceState,
  StartInstanceRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Run } from "../run.js";
import { coldBoot, pinBundle } from "../steps/boot.js";
import { letGoOn } from "../steps/capture.js";
import { fetchImage, provision } from "../steps/provision.js";
import { begin, enter } from "../transitions.js";
import { defineVerb } from "../verb.js";

export const start = defineVerb({
  kind: "start",
  request: StartInstanceRequestSchema,

  admit({ instanceId }, admission) {
    begin(admission, instanceId, "start");
  },

  steps: [
    fetchImage,
    {
      name: provision.name,
      async run(run) {
        await provision.run(run);
        if (!(await hasSurvived(run))) return pinBundle(run);
        await letGoOn(run, "failed-pause");
        // The sandbox is adopted here, because a boot step that fails would release it.
        await coldBoot(run);
        run.replan();
      },
    },
    { name: "boot", run: coldBoot },
  ],

  finish: (run, tx) => enter(tx, run.operation, InstanceState.RUNNING),

  async undo(run) {
    // Before the boot, any sandbox is one that survived, and the next try may still save it.
    if (run.operation.currentStep === "boot") await run.services.sandboxes.release(run.record);
    run.store((tx) => enter(tx, run.operation, InstanceState.FAILED));
  },
});

/** A FAILED instance may still have its sandbox, frozen or not. The start then keeps it. */
async function hasSurvived(run: Run): Promise<boolean> {
  return run.stored.fromState === InstanceState.FAILED && run.runtime.isAlive(run.instanceId);
}
