// A sandbox takes its sizes when it is made. So an instance that runs is paused, grown and resumed.
import { wrongState } from "../../core/states.js";
import type { Admission } from "../../engine/verb.js";
import {
  ErrorReason,
  InstanceState,
  type PauseInstanceRequestSchema,
  type ResizeInstanceRequest,
  ResizeInstanceRequestSchema,
  type ResumeInstanceRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { bootResourcesOf, type InstanceRecord, idOf } from "../../journal/records.js";
import { checkQuota } from "../../projects/quotas.js";
import type { Capacity } from "../admission/capacity.js";
import { awaitsColdBoot, grownResources, setResources } from "../admission/sizes.js";
import { claim } from "../admission/transitions.js";
import type { Host } from "../host.js";
import type { Sandboxes } from "../sandboxes.js";
import { defineVerb, type Engine, type Run, type Verb } from "../verb.js";

const { CREATED, RUNNING, PAUSED, STOPPED, CHECKPOINTING, RESUMING, STARTING } = InstanceState;

interface Needs {
  engine: Engine;
  host: Host;
  sandboxes: Sandboxes;
  capacity: Capacity;
  pause: Verb<typeof PauseInstanceRequestSchema>;
  resume: Verb<typeof ResumeInstanceRequestSchema>;
}

export function resizeVerbs({ engine, host, sandboxes, capacity, pause, resume }: Needs) {
  const runs = ({ instance }: InstanceRecord) =>
    [RUNNING, CHECKPOINTING, RESUMING, STARTING].includes(instance.state);

  /** Gives the new sizes, if there are any, and throws unless there is room for them. */
  function check({ tx }: Admission, record: InstanceRecord, request: ResizeInstanceRequest) {
    const { instance } = record;
    const resources = grownResources(
      instance.resources,
      request.resources,
      sandboxes.runtimeOf(record),
      host,
    );
    if (!resources) return undefined;
    const moreMib = resources.diskMib - instance.resources.diskMib;
    if (moreMib > 0) checkQuota(tx.read, instance.project, "diskMib", moreMib);
    // Nothing shrinks, so an instance at rest must not get a size at which it cannot run.
    capacity.admit({ ...record, instance: { ...instance, resources } });
    return resources;
  }

  async function growIt(run: Run<ResizeInstanceRequest>): Promise<void> {
    const { target, request, signal } = run;
    const { record, runtime } = target;
    const { state } = record.instance;
    const resources = request.resources ?? record.instance.resources;
    const hasMemory = state === RUNNING || state === PAUSED;
    // One whose create has failed has no disk yet.
    if (record.bootstrap && (!hasMemory || runtime.capabilities.liveResize)) {
      // A standby has the old sizes.
      await target.release();
      await runtime.growDisk?.({ ...target.sandbox, resources }, signal);
    }
    const instance = { ...record.instance, resources, bootResources: bootResourcesOf(record) };
    const awaited = hasMemory && awaitsColdBoot({ instance }, runtime);
    if (awaited) run.degrade(awaited);
    run.store((tx) => {
      const own = tx.edit(target.id);
      setResources(own, resources);
      if (!hasMemory) own.instance.bootResources = undefined;
    });
  }

  const grow = defineVerb({
    kind: "grow",
    request: ResizeInstanceRequestSchema,
    admit(request, admission) {
      const record = claim(admission, request.instanceId);
      const { state } = record.instance;
      if (![CREATED, RUNNING, PAUSED, STOPPED].includes(state))
        throw wrongState(record.instance, "resize", ErrorReason.INVALID_SPEC);
      request.resources = check(admission, record, request);
      if (!request.resources) return admission.skip();
      if (state === RUNNING && sandboxes.runtimeOf(record).capabilities.liveResize)
        admission.runFirst(pause, {
          instanceId: idOf(record),
          requireMemory: true,
          standbySeconds: 0,
        });
    },
    steps: [{ name: "grow", run: growIt }],
    // A failure leaves the instance in its state, at its size.
    async undo() {},
  });

  async function resumeIt(run: Run): Promise<void> {
    if (!run.notes.wasRunning) return;
    const isPaused = run.target.record.instance.state === PAUSED;
    if (!isPaused && !engine.partOf(run, "the resume")) return;
    const target = { case: "instanceId", value: run.target.id } as const;
    await engine.delegate(run, "the resume", resume, {
      target,
      requireMemory: true,
      fromAnyState: true,
    });
  }

  const resize = defineVerb({
    kind: "resize",
    request: ResizeInstanceRequestSchema,
    isComposite: true,
    admit(request, admission) {
      const { tx, draft } = admission;
      const record = tx.read.instance(request.instanceId);
      request.instanceId = idOf(record);
      draft.operation.instanceId = idOf(record);
      if (!check(admission, record, request)) return admission.skip();
      draft.notes.wasRunning = runs(record) && sandboxes.runtimeOf(record).capabilities.liveResize;
    },
    steps: [
      {
        name: "grow",
        run: async (run) => void (await engine.delegate(run, "the growth", grow, run.request)),
      },
      { name: "resume", isPlanned: (_, { draft }) => draft.notes.wasRunning, run: resumeIt },
    ],
    async undo(run) {
      await resumeIt(run).catch(() => run.degrade("the instance is left paused, with its memory"));
    },
  });

  return { resize, grow };
}
