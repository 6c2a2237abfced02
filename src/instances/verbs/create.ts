import { create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { invalid } from "../../core/errors.js";
import { InstanceRecordSchema } from "../../gen/barista/journal/v1/journal_pb.js";
import {
  CreateInstanceRequestSchema,
  InstancePolicySchema,
  InstanceState,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { ImageStore } from "../../images/image-store.js";
import type { Journal } from "../../journal/journal.js";
import { asInstanceRecord } from "../../journal/records.js";
import { checkQuota } from "../../projects/quotas.js";
import { checkedMounts } from "../admission/mounts.js";
import { checkedNetwork, checkSecretsExist } from "../admission/network.js";
import { checkPolicy } from "../admission/policy.js";
import {
  checkPins,
  checkSpec,
  chooseRuntime,
  resolveResources,
  unusedId,
} from "../admission/spec-checks.js";
import { enter } from "../admission/transitions.js";
import type { Host } from "../host.js";
import type { Sandboxes } from "../sandboxes.js";
import { fetchImageStep, makeDisk, reportMissingProtections } from "../steps/provision.js";
import { stopSignalOf } from "../steps/stop-signal.js";
import { defineVerb } from "../verb.js";

interface Needs {
  journal: Journal;
  host: Host;
  sandboxes: Sandboxes;
  images: Pick<ImageStore, "get" | "pull">;
  defaultStandbySeconds: number;
}

export function createVerb({ host, journal, sandboxes, images, defaultStandbySeconds }: Needs) {
  return defineVerb({
    kind: "create",
    request: CreateInstanceRequestSchema,

    admit(request, { tx, draft }) {
      const { spec, policy: asked = create(InstancePolicySchema) } = request;
      if (!spec) throw invalid("The request has no spec.");
      checkSpec(spec);
      const { project } = tx.read;
      const network = spec.network && checkedNetwork(spec.network);
      checkSecretsExist(tx.read, project, network);
      const resources = resolveResources(spec.resources, host);
      const runtime = chooseRuntime(request, sandboxes.runtimes);
      const mounts = checkedMounts(tx.read, spec.mounts);
      checkPins(spec, resources, runtime, host);
      checkQuota(tx.read, project, "instances", 1);
      checkQuota(tx.read, project, "diskMib", resources.diskMib);

      const instanceId = unusedId(tx.read, project, spec.instanceId);
      const policy = checkPolicy(
        tx,
        { instanceId, project },
        {
          ...asked,
          ttlSeconds: asked.ttlSeconds || spec.ttlSeconds,
          ttlAction: asked.ttlAction || spec.ttlAction,
          standbySeconds: asked.standbySeconds ?? (runtime.standby ? defaultStandbySeconds : 0),
        },
      );
      const record = create(InstanceRecordSchema, {
        instance: {
          spec: { ...spec, instanceId, network, mounts },
          project,
          policy,
          resources,
          runtime: runtime.name,
          createdAt: timestampFromMs(tx.nowMs),
        },
        creator: draft.caller,
        requiresHardwareIsolation: request.requireHardwareIsolation,
      });
      tx.addInstance(asInstanceRecord(record));
      draft.operation.instanceId = instanceId;
      enter(tx, draft, InstanceState.CREATING);
    },

    steps: [
      fetchImageStep({ journal, images }),
      {
        name: "provision",
        async run(run) {
          await makeDisk(run);
          reportMissingProtections(run);
          // A bad one is reported now, and not only at a stop that nobody may be watching.
          await stopSignalOf(run, images);
        },
      },
    ],

    finish: (run, tx) => enter(tx, run.stored, InstanceState.CREATED),

    async undo(run) {
      await run.target.destroy();
      run.store((tx) => enter(tx, run.stored, InstanceState.FAILED));
    },
  });
}
