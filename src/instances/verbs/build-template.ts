import { invalid } from "../../core/errors.js";
import { required } from "../../core/required.js";
import {
  type BuildTemplateRequest,
  BuildTemplateRequestSchema,
  type CreateTemplateRequestSchema,
  type DestroyInstanceRequestSchema,
  InstanceState,
  type RunInstanceRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../../journal/journal.js";
import { notReady } from "../readiness.js";
import { defineVerb, type Engine, type Run, type Verb } from "../verb.js";
import { checkNewTemplate } from "./templates.js";

interface Needs {
  engine: Engine;
  journal: Journal;
  run: Verb<typeof RunInstanceRequestSchema>;
  createTemplate: Verb<typeof CreateTemplateRequestSchema>;
  destroy: Verb<typeof DestroyInstanceRequestSchema>;
}

/** Runs an instance until it is ready, makes a template of it, and destroys it. */
export function buildTemplateVerb({ engine, journal, createTemplate, destroy, ...verbs }: Needs) {
  async function runIt(run: Run<BuildTemplateRequest>): Promise<void> {
    await engine.delegate(run, "the run", verbs.run, required(run.request.run, "the run"));
    // A run is content with a workload that has ended well, which leaves no memory to keep.
    const { instance } = run.target.record;
    if (instance.state === InstanceState.STOPPED) throw notReady(instance);
  }

  async function save(run: Run<BuildTemplateRequest>): Promise<void> {
    const request = { ...required(run.request.template, "the template"), source: run.target.id };
    const { snapshotId } = await engine.delegate(run, "the template", createTemplate, request);
    run.operation.snapshotId = snapshotId;
  }

  async function destroyIt(run: Run): Promise<void> {
    // Without a part of its own, the run has not made the instance that has this id.
    if (!engine.partOf(run, "the run")?.partIds.length) return;
    if (!journal.read.findInstance(run.target.id)) return;
    await engine.delegate(run, "the destroy", destroy, { instanceId: run.target.id });
  }

  return defineVerb({
    kind: "build_template",
    request: BuildTemplateRequestSchema,
    isComposite: true,

    admit({ template, run }, admission) {
      if (!template || !run) throw invalid("The request needs both a template and a run.");
      checkNewTemplate(admission.tx.read, template);
      admission.check(verbs.run, run);
      const { source } = run;
      const id =
        source.case === "create" ? source.value.spec?.instanceId : source.value?.targetInstanceId;
      admission.draft.operation.instanceId = id?.toUpperCase() ?? "";
    },

    steps: [
      { name: "run", run: runIt },
      { name: "save", run: save },
      { name: "destroy", run: destroyIt },
    ],

    async undo(run) {
      // An instance that did not get ready is kept, as after any run, since its log says why.
      if (run.operation.currentStep !== "run") await destroyIt(run).catch(() => {});
    },
  });
}
