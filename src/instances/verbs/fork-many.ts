import { create } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { BaristaError, invalid } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import { required } from "../../core/required.js";
import type { ForkInstanceRequest } from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  ForkInstanceRequestSchema,
  ForkTargetSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { takeSource } from "../admission/source.js";
import type { Sandboxes } from "../sandboxes.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import type { Engine, Run, Step, Verb } from "../verb.js";
import { defineVerb } from "../verb.js";

const MAX_COUNT = 1000;
const AT_ONCE = 8;

interface Needs {
  engine: Engine;
  sandboxes: Sandboxes;
  catalog: SnapshotCatalog;
  captureSource: Step;
  fork: Verb<typeof ForkInstanceRequestSchema>;
}

/** Makes several forks that all begin at the same moment of their source. */
export function forkManyVerb({ engine, sandboxes, catalog, captureSource, fork }: Needs) {
  async function forkEach(run: Run<ForkInstanceRequest>): Promise<void> {
    const { count, targets } = run.request;
    const source = {
      source: "",
      sourceInstanceId: "",
      sourceSnapshotId: run.notes.sourceSnapshotId,
    };
    const made: string[] = [];
    let failure: BaristaError | undefined;
    const inTurn = pLimit(AT_ONCE);
    async function forkOne(n: number): Promise<void> {
      const name = `fork ${n}`;
      // One that was begun before a restart goes on, and so has to be waited for and named.
      if (failure && !engine.partOf(run, name)) return;
      try {
        const request = { ...nthRequest(run.request, n), ...source };
        made.push((await engine.delegate(run, name, fork, request)).instanceId);
      } catch (error) {
        failure ??= BaristaError.from(error);
      }
      run.showProgress(`${made.length} of ${count}`);
    }
    await Promise.all(targets.map((_, n) => inTurn(forkOne, n)));
    if (!failure) return;
    const others =
      made.length > 0 ? `\n${made.length} of the forks were made, and run: ${made.join(" ")}` : "";
    throw new BaristaError(failure.reason, failure.message + others);
  }

  return defineVerb({
    kind: "fork_many",
    request: ForkInstanceRequestSchema,
    isComposite: true,

    admit(request, admission) {
      const { count, targets } = request;
      if (count > MAX_COUNT)
        throw invalid(`The count of forks is ${count}, and must be from 1 to ${MAX_COUNT}.`);
      if (request.targetInstanceId)
        throw invalid("Several forks cannot have one id. Leave it out.");
      if (targets.length > count)
        throw invalid(`There are ${targets.length} targets for ${count} forks. Raise the count.`);
      // The ids are chosen now, so that a node that restarts makes the same forks.
      request.targets = Array.from({ length: count }, (_, n) => {
        const target = targets[n] ?? create(ForkTargetSchema);
        return { ...target, instanceId: target.instanceId || newId() };
      });
      admission.check(fork, nthRequest(request, 0));
      takeSource(admission, sandboxes, request, "fork");
    },

    steps: [captureSource, { name: "fork-each", run: forkEach }],

    finish: (run, tx) => catalog.release(run, tx, run.notes.sourceSnapshotId),

    async undo(run) {
      catalog.eraseAfterwards(run);
      run.store((tx) => catalog.release(run, tx, run.notes.sourceSnapshotId));
    },
  });
}

function nthRequest(request: ForkInstanceRequest, n: number): ForkInstanceRequest {
  const { instanceId, labels, env } = required(request.targets[n], "a fork's target");
  const { policy } = request;
  return {
    ...request,
    count: 0,
    targets: [],
    targetInstanceId: instanceId,
    labels: { ...request.labels, ...labels },
    env: { ...request.env, ...env },
    policy: policy && { ...policy, name: policy.name && `${policy.name}-${n + 1}` },
  };
}
