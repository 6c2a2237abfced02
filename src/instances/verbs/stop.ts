import { create } from "@bufbuild/protobuf";
import { invalid } from "../../core/errors.js";
import { required } from "../../core/required.js";
import {
  InstanceState,
  StopInstanceRequestSchema,
  StopReasonSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { dropPauseSnapshot } from "../snapshot-records.js";
import { endWorkload, release } from "../steps/shutdown.js";
import { begin, enter } from "../transitions.js";
import { defineVerb } from "../verb.js";

const MAX_GRACE_SECONDS = 86_400;

export const stop = defineVerb({
  kind: "stop",
  request: StopInstanceRequestSchema,

  admit({ instanceId, graceSeconds }, admission) {
    if (graceSeconds > MAX_GRACE_SECONDS) {
      throw invalid(`grace_seconds is ${graceSeconds}, and the most is ${MAX_GRACE_SECONDS}.`);
    }
    begin(admission, instanceId, "stop");
    admission.draft.notes.stopReason ??= create(StopReasonSchema, { requested: true });
  },

  steps: [
    {
      name: "end-workload",
      isPlanned: (_, { draft }) => !!draft.notes.stopReason?.requested,
      async run(run) {
        const reason = required(run.notes.stopReason, "a stop's reason");
        const { graceSeconds } = run.request;
        reason.exitCode = await endWorkload(run, graceSeconds * 1000);
        if (reason.exitCode === undefined)
          reason.detail ||= `killed after ${graceSeconds} s of grace`;
      },
    },
    release,
  ],

  finish(run, tx) {
    dropPauseSnapshot(run, tx);
    enter(tx, run.operation, InstanceState.STOPPED, run.notes.stopReason);
  },

  async undo(run) {
    run.store((tx) => enter(tx, run.operation, InstanceState.FAILED));
  },
});
