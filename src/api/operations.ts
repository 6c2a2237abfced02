import type { DescMessage, MessageShape } from "@bufbuild/protobuf";
import type { HandlerContext, ServiceImpl } from "@connectrpc/connect";
import { Code } from "@connectrpc/connect";
import { BaristaError, invalid } from "../core/errors.js";
import { isLocalForm } from "../core/image-source.js";
import type { Trigger } from "../engine/verb.js";
import type { Endpoints } from "../gateway/endpoints.js";
import type {
  CreateInstanceRequest,
  NodeAgent,
  Operation,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { ErrorReason, EventType } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { ImageStore } from "../images/image-store.js";
import type { Verb } from "../instances/verb.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import { callerIsLocal } from "./server.js";

const MAX_KEY_LENGTH = 256;

export interface OperationNeeds extends Lifecycle {
  images: Pick<ImageStore, "get">;
  endpoints?: Endpoints;
}

type Request<Desc extends DescMessage> = MessageShape<Desc> & {
  idempotencyKey: string;
  queueTimeoutMs?: number;
};

/** The calls that hand their request to the engine. */
export function operationCalls({ engine, verbs, images, endpoints }: OperationNeeds) {
  const submit =
    <Desc extends DescMessage>(verb: Verb<Desc>, trigger?: Trigger) =>
    (request: Request<Desc>, { signal }: HandlerContext): Promise<Operation> => {
      const { idempotencyKey: key, queueTimeoutMs: queueMs } = request;
      if (!key || key.length > MAX_KEY_LENGTH) {
        throw invalid(
          `Give an idempotency_key of 1 to ${MAX_KEY_LENGTH} characters, such as a ULID.`,
        );
      }
      // How long a client waits is no part of what it asks for, so a repeat may differ in that.
      if (queueMs) request.queueTimeoutMs = 0;
      return engine.submit(verb, request, { key, trigger, queueMs, signal });
    };

  /** Refuses an image that the caller may not have, and gives the trigger for the create. */
  async function checkCreate(
    { spec, policy }: CreateInstanceRequest,
    context: HandlerContext,
  ): Promise<Trigger | undefined> {
    const oci = spec?.template?.oci;
    if (oci && isLocalForm(oci.image) && !(await images.get(oci.digest).catch(() => undefined))) {
      checkImageAccess(oci.image, context);
    }
    if (endpoints || !policy?.ports.length) return undefined;
    // The ports are kept, since the node may get a gateway at its next start.
    return ({ tx, draft: { operation } }) => {
      const message = "its ports are not served until the node is started with --gateway";
      operation.degraded = message;
      tx.emit({
        type: EventType.DEGRADATION,
        instanceId: spec?.instanceId.toUpperCase(),
        opId: operation.opId,
        message,
      });
    };
  }

  return {
    pullImage(request, context) {
      checkImageAccess(request.image, context);
      return submit(verbs.pull)(request, context);
    },
    removeImage: submit(verbs.removeImage),
    collectGarbage: submit(verbs.collectGarbage),
    createInstance: async (request, context) =>
      submit(verbs.create, await checkCreate(request, context))(request, context),
    async runInstance(request, context) {
      const { source } = request;
      const trigger =
        source.case === "create" ? await checkCreate(source.value, context) : undefined;
      return submit(verbs.run, trigger)(request, context);
    },
    startInstance: submit(verbs.start),
    stopInstance: submit(verbs.stop),
    pauseInstance: submit(verbs.pause),
    resumeInstance: submit(verbs.resume),
    checkpointInstance: submit(verbs.checkpoint),
    forkInstance(request, context) {
      if (request.count > 1) return submit(verbs.forkMany)(request, context);
      if (request.targets.length > 0)
        throw invalid("Targets are for a count above 1. Give target_instance_id.");
      return submit(verbs.fork)(request, context);
    },
    destroyInstance: submit(verbs.destroy),
    createSnapshot: submit(verbs.createSnapshot),
    deleteSnapshot: submit(verbs.deleteSnapshot),
    createTemplate: submit(verbs.createTemplate),
    deleteTemplate: submit(verbs.deleteTemplate),
  } satisfies Partial<ServiceImpl<typeof NodeAgent>>;
}

/** The node runs as root, so a caller from elsewhere must not have it read the host's files. */
function checkImageAccess(image: string, context: HandlerContext): void {
  if (!isLocalForm(image) || context.values.get(callerIsLocal)) return;
  throw new BaristaError(
    ErrorReason.UNSPECIFIED,
    `"${image}" is on the node's own host, and only callers on its unix socket may pull from there. Use a registry.`,
    { code: Code.PermissionDenied },
  );
}
