import { create } from "@bufbuild/protobuf";
import { invalid } from "../../core/errors.js";
import { required } from "../../core/required.js";
import type { ResumeInstanceRequestSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  InstanceState,
  StopInstanceRequestSchema,
  StopReasonSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { begin, claim, enter } from "../admission/transitions.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import type { Teardown } from "../steps/teardown.js";
import type { Verb } from "../verb.js";
import { defineVerb } from "../verb.js";

const MAX_GRACE_SECONDS = 86_400;

interface Needs {
  teardown: Teardown;
  catalog: SnapshotCatalog;
  resume(): Verb<typeof ResumeInstanceRequestSchema>;
}

export function stopVerb({ teardown, catalog, resume }: Needs) {
  return defineVerb({
    kind: "stop",
    request: StopInstanceRequestSchema,

    admit({ instanceId, graceSeconds, fromAnyState }, admission) {
      if (graceSeconds > MAX_GRACE_SECONDS) {
        throw invalid(`grace_seconds is ${graceSeconds}, and the most is ${MAX_GRACE_SECONDS}.`);
      }
      const { state } = claim(admission, instanceId).instance;
      if (fromAnyState && state === InstanceState.STOPPED) return admission.skip();
      if (fromAnyState && state === InstanceState.PAUSED) {
        admission.runFirst(resume(), { target: { case: "instanceId", value: instanceId } });
      }
      begin(admission, "stop");
      admission.draft.notes.stopReason ??= create(StopReasonSchema, { requested: true });
    },

    steps: [
      {
        name: "end-workload",
        isPlanned: (_, { draft }) => !!draft.notes.stopReason?.requested,
        async run(run) {
          const reason = required(run.notes.stopReason, "a stop's reason");
          const { graceSeconds } = run.request;
          reason.exitCode = await teardown.endWorkload(run, graceSeconds * 1000);
          if (reason.exitCode === undefined)
            reason.detail ||= `killed after ${graceSeconds} s of grace`;
        },
      },
      { name: "release", run: (run) => teardown.release(run) },
    ],

    finish(run, tx) {
      catalog.dropPause(run, tx);
      enter(tx, run.stored, InstanceState.STOPPED, run.notes.stopReason);
    },

    async undo(run) {
      run.store((tx) => enter(tx, run.stored, InstanceState.FAILED));
    },
  });
}
