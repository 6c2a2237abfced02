import { invalid } from "../../core/errors.js";
import type {
  CreateInstanceRequestSchema,
  ForkInstanceRequestSchema,
  RunInstanceRequest,
  StartInstanceRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  InstanceState,
  RunInstanceRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../../journal/journal.js";
import { checkVolumesAreFree } from "../admission/mounts.js";
import { isReady, notReady, untilReadyOrAtRest } from "../readiness.js";
import type { Engine, Run, Verb } from "../verb.js";
import { defineVerb } from "../verb.js";

interface Needs {
  engine: Engine;
  journal: Journal;
  create: Verb<typeof CreateInstanceRequestSchema>;
  start: Verb<typeof StartInstanceRequestSchema>;
  fork: Verb<typeof ForkInstanceRequestSchema>;
}

/** Creates and starts an instance, or forks one, and waits until it is ready. */
export function runVerb({ engine, journal, create, start, fork }: Needs) {
  const isNew = ({ source }: RunInstanceRequest) => source.case === "create";

  async function make(run: Run<RunInstanceRequest>): Promise<void> {
    const { source } = run.request;
    if (source.case === "create") await engine.delegate(run, "the create", create, source.value);
    if (source.case === "fork") {
      run.operation.actualForkMode = (
        await engine.delegate(run, "the fork", fork, source.value)
      ).actualForkMode;
    }
  }

  async function startIt(run: Run): Promise<void> {
    await engine.delegate(run, "the start", start, {
      instanceId: run.target.id,
      fromAnyState: true,
    });
  }

  async function waitUntilReady({
    target,
    request,
    clock,
    signal,
  }: Run<RunInstanceRequest>): Promise<void> {
    const { instance } = await untilReadyOrAtRest(
      journal,
      clock,
      target.id,
      request.readyTimeoutMs,
      signal,
    );
    const hasFinished = instance.stopReason?.exitCode === 0 && !instance.stopReason.requested;
    // Without a ready command, one that has gone to sleep since was ready when it ran.
    const wasReady =
      instance.state === InstanceState.PAUSED && !instance.spec.process?.readyCmd.length;
    if (!isReady(instance) && !wasReady && !hasFinished) throw notReady(instance);
  }

  return defineVerb({
    kind: "run",
    request: RunInstanceRequestSchema,
    isComposite: true,

    admit({ source }, admission) {
      if (!source.case) throw invalid("The request has neither a create nor a fork.");
      if (source.case === "create") admission.check(create, source.value);
      else if (source.value.count > 1)
        throw invalid("A run makes one instance. Leave out the count.");
      else admission.check(fork, source.value);
      // The start would refuse this too, but only after the create.
      const { read } = admission.tx;
      if (source.case === "create")
        checkVolumesAreFree(read.of(read.project), "", source.value.spec?.mounts ?? []);
      const id =
        source.case === "create" ? source.value.spec?.instanceId : source.value.targetInstanceId;
      admission.draft.operation.instanceId = id?.toUpperCase() ?? "";
    },

    steps: [
      { name: "create", isPlanned: isNew, run: make },
      { name: "start", isPlanned: isNew, run: startIt },
      { name: "fork", isPlanned: (request) => !isNew(request), run: make },
      { name: "wait-until-ready", run: waitUntilReady },
    ],

    async undo({ target: { id }, stored: { failure }, operation, afterwards }) {
      // The request had the variables of an instance that may have been destroyed before this ended.
      afterwards.push(() => journal.eraseDeleted());
      const state = journal.read.findInstance(id)?.instance.state ?? InstanceState.DESTROYED;
      const isGone = state === InstanceState.DESTROYED || state === InstanceState.DESTROYING;
      // Without a part, an instance that has this id is somebody else's.
      if (!failure || isGone || operation.partIds.length === 0) return;
      failure.message += `\nThe instance is kept. Remove it with "barista destroy ${id}".`;
    },
  });
}
