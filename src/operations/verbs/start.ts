import {
  InstanceState,
  StartInstanceRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { coldBoot } from "../boot.js";
import { fetchImage, provision } from "../prepare.js";
import { begin, enter } from "../transitions.js";
import { defineVerb } from "../verb.js";

export const start = defineVerb({
  kind: "start",
  request: StartInstanceRequestSchema,

  admit({ instanceId }, admission) {
    begin(admission, instanceId, "start");
  },

  steps: [fetchImage, provision, { name: "boot", run: coldBoot }],

  finish: (run, tx) => enter(tx, run.operation, InstanceState.RUNNING),

  async undo(run) {
    await run.services.sandboxes.release(run.record);
    run.store((tx) => enter(tx, run.operation, InstanceState.FAILED));
  },
});
