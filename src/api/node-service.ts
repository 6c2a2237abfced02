import type { DescMessage, MessageShape } from "@bufbuild/protobuf";
import { Code, type HandlerContext, type ServiceImpl } from "@connectrpc/connect";
import { BaristaError, invalid } from "../core/errors.js";
import { isUlid } from "../core/ids.js";
import { isLocalForm } from "../core/image-source.js";
import {
  ErrorReason,
  InstanceStateSchema,
  type NodeAgent,
  type Operation,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../journal/records.js";
import type { Engine } from "../operations/engine.js";
import type { Services } from "../operations/services.js";
import type { Verb } from "../operations/verb.js";
import * as verbs from "../operations/verbs/index.js";
import { exec } from "./exec.js";
import { fileCalls } from "./files.js";
import { reachGuest } from "./guest-access.js";
import { type Identity, nodeInfo } from "./node-info.js";
import { callerIsLocal, sendHeaders } from "./server.js";
import { watchEvents, watchOperation } from "./watch.js";

const MAX_KEY_LENGTH = 256;

/** Contract A. Each mutation hands its request to the engine, and each read goes to the journal. */
export function nodeService(
  identity: Identity,
  services: Services,
  engine: Engine,
): Partial<ServiceImpl<typeof NodeAgent>> {
  const { journal, images } = services;
  const { read } = journal;

  const submit =
    <Desc extends DescMessage>(verb: Verb<Desc>) =>
    (request: MessageShape<Desc> & { idempotencyKey: string }): Promise<Operation> => {
      const key = request.idempotencyKey;
      if (key && key.length <= MAX_KEY_LENGTH) return engine.submit(verb, request, { key });
      throw invalid(
        `Give an idempotency_key of 1 to ${MAX_KEY_LENGTH} characters, such as a ULID.`,
      );
    };

  return {
    getNodeInfo: () => nodeInfo(identity, services),

    pullImage(request, context) {
      checkImageAccess(request.image, context);
      return submit(verbs.pull)(request);
    },
    async createInstance(request, context) {
      const oci = request.spec?.template?.oci;
      if (oci && isLocalForm(oci.image) && !(await images.get(oci.digest).catch(() => undefined))) {
        checkImageAccess(oci.image, context);
      }
      return submit(verbs.create)(request);
    },
    startInstance: submit(verbs.start),
    stopInstance: submit(verbs.stop),
    pauseInstance: submit(verbs.pause),
    resumeInstance: submit(verbs.resume),
    destroyInstance: submit(verbs.destroy),

    getInstance: ({ instanceId }) => read.instance(instanceId).instance,
    listInstances({ states, labelSelector }) {
      const all = InstanceStateSchema.values.map(({ number }) => number);
      const instances = read
        .instances(states.length > 0 ? states : all)
        .map(({ instance }) => instance)
        .filter(({ spec }) =>
          Object.entries(labelSelector).every(([key, value]) => spec.labels[key] === value),
        );
      return { instances };
    },
    listSnapshots({ instanceId }) {
      const records = read.snapshots(instanceId && idOf(read.instance(instanceId)));
      return { snapshots: records.map(({ snapshot }) => snapshot) };
    },

    getOperation: ({ opId }) => read.operation(opId).operation,
    watchOperation: ({ opId }, { signal }) => watchOperation(journal, opId, signal),
    watchEvents({ fromCursor, instanceId }, context) {
      // A client may subscribe to an instance that it is about to create.
      const isName = instanceId && !isUlid(instanceId);
      const id = isName ? idOf(read.instance(instanceId)) : instanceId.toUpperCase();
      const after = fromCursor || read.lastCursor();
      sendHeaders(context);
      return watchEvents(journal, after, id, context.signal);
    },

    exec: (frames, { signal }) => exec(services, frames, signal),
    ...fileCalls(reachGuest.bind(undefined, services)),
  };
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
