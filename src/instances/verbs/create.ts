import { create as createMessage } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { invalid } from "../../core/errors.js";
import { InstanceRecordSchema } from "../../gen/barista/journal/v1/journal_pb.js";
import {
  CreateInstanceRequestSchema,
  InstancePolicySchema,
  InstanceState,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { asInstanceRecord } from "../../journal/records.js";
import { checkPolicy } from "../admission/policy.js";
import {
  checkSpec,
  checkTemplate,
  chooseRuntime,
  resolveResources,
  unusedId,
} from "../admission/spec-checks.js";
import { fetchImage, provision } from "../steps/provision.js";
import { enter } from "../transitions.js";
import { defineVerb } from "../verb.js";

export const create = defineVerb({
  kind: "create",
  request: CreateInstanceRequestSchema,

  admit(request, { tx, draft, services: { host, network, sandboxes } }) {
    const { spec } = request;
    if (!spec) throw invalid("The request has no spec.");
    checkSpec(spec);
    const resources = resolveResources(spec.resources, host);
    const runtime = chooseRuntime(request, sandboxes.runtimes);
    checkTemplate(spec, resources, runtime, host);

    const instanceId = unusedId(tx.read, spec.instanceId);
    const asked = request.policy ?? createMessage(InstancePolicySchema);
    const policy = checkPolicy(tx, instanceId, {
      ...asked,
      ttlSeconds: asked.ttlSeconds || spec.ttlSeconds,
      ttlAction: asked.ttlAction || spec.ttlAction,
    });

    const record = createMessage(InstanceRecordSchema, {
      instance: {
        spec: { ...spec, instanceId },
        policy,
        resources,
        runtime: runtime.name,
        createdAt: timestampFromMs(tx.nowMs),
      },
      requiresHardwareIsolation: request.requireHardwareIsolation,
      address: runtime.capabilities.nodeNetwork
        ? network?.subnet.allocate((address) => tx.read.addressIsTaken(address))
        : "",
    });
    tx.addInstance(asInstanceRecord(record));
    draft.operation.instanceId = instanceId;
    enter(tx, draft.operation, InstanceState.CREATING);
  },

  steps: [fetchImage, provision],

  finish: (run, tx) => enter(tx, run.operation, InstanceState.CREATED),

  async undo(run) {
    await run.runtime.destroy(run.instanceId);
    run.store((tx) => enter(tx, run.operation, InstanceState.FAILED));
  },
});
