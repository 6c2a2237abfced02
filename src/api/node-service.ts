import type { DescMessage, MessageShape } from "@bufbuild/protobuf";
import { Code, type HandlerContext, type ServiceImpl } from "@connectrpc/connect";
import { CURSOR_HEADER } from "../core/cursor-header.js";
import { BaristaError, invalid } from "../core/errors.js";
import { isUlid } from "../core/ids.js";
import { isLocalForm } from "../core/image-source.js";
import type { Endpoints } from "../gateway/endpoints.js";
import {
  ErrorReason,
  type NodeAgent,
  type Operation,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { updatePolicy } from "../instances/admission/policy.js";
import type { Engine, Submission } from "../instances/engine.js";
import type { Services } from "../instances/services.js";
import type { Verb } from "../instances/verb.js";
import * as verbs from "../instances/verbs/index.js";
import { idOf } from "../journal/records.js";
import { drain } from "../upkeep/drain.js";
import type { Waker } from "../upkeep/waker.js";
import { fileCalls } from "./files.js";
import { folderCalls } from "./folders.js";
import { reachGuests } from "./guest-access.js";
import { listImages } from "./images.js";
import { listInstances, listSnapshots, present } from "./listings.js";
import { type Identity, nodeInfo } from "./node-info.js";
import { processCalls } from "./processes.js";
import { callerIsLocal, sendHeaders } from "./server.js";
import { reportNoGateway, sleepCalls } from "./sleep.js";
import { diskUsage, stats } from "./usage.js";
import { checkCursor, watchEvents, watchOperation } from "./watch.js";

const MAX_KEY_LENGTH = 256;

/** The parts of a node that its API stands on. */
export interface NodeParts {
  identity: Identity;
  services: Services;
  engine: Engine;
  waker: Waker;
  /** Absent if the node has no gateway. */
  endpoints?: Endpoints;
  /** The path of a file in the data directory. */
  file(name: string): string;
}

/** Contract A. Each mutation hands its request to the engine, and each read goes to the journal. */
export function nodeService(parts: NodeParts): ServiceImpl<typeof NodeAgent> {
  const { identity, services, engine, waker, endpoints, file } = parts;
  const { journal, images } = services;
  const { read } = journal;

  const reach = reachGuests(services, waker);

  const submit =
    <Desc extends DescMessage>(verb: Verb<Desc>, trigger?: Submission["trigger"]) =>
    (request: MessageShape<Desc> & { idempotencyKey: string }): Promise<Operation> => {
      const key = request.idempotencyKey;
      if (key && key.length <= MAX_KEY_LENGTH)
        return engine.submit(verb, request, { key, trigger });
      throw invalid(
        `Give an idempotency_key of 1 to ${MAX_KEY_LENGTH} characters, such as a ULID.`,
      );
    };

  return {
    getNodeInfo: () => nodeInfo(identity, services),
    getStats: (request) => stats(services, request),
    getDiskUsage: () => diskUsage(services, file),
    drainNode: async () => ({ operations: await drain({ services, engine }) }),

    pullImage(request, context) {
      checkImageAccess(request.image, context);
      return submit(verbs.pull)(request);
    },
    listImages: () => listImages(services),
    removeImage: submit(verbs.removeImage),
    collectGarbage: submit(verbs.collectGarbage),
    async createInstance(request, context) {
      const oci = request.spec?.template?.oci;
      if (oci && isLocalForm(oci.image) && !(await images.get(oci.digest).catch(() => undefined))) {
        checkImageAccess(oci.image, context);
      }
      const isUnserved = !endpoints && !!request.policy?.ports.length;
      return submit(verbs.create, isUnserved ? reportNoGateway(request) : undefined)(request);
    },
    startInstance: submit(verbs.start),
    stopInstance: submit(verbs.stop),
    pauseInstance: submit(verbs.pause),
    resumeInstance: submit(verbs.resume),
    checkpointInstance: submit(verbs.checkpoint),
    forkInstance: submit(verbs.fork),
    destroyInstance: submit(verbs.destroy),
    updateInstance: async (request) => present(services, await updatePolicy(services, request)),

    getInstance: ({ instanceId }) => present(services, read.instance(instanceId)),
    listInstances: (request) => listInstances(services, request),

    createSnapshot: submit(verbs.createSnapshot),
    listSnapshots: (request) => listSnapshots(services, request),
    deleteSnapshot: submit(verbs.deleteSnapshot),

    getOperation: ({ opId }) => read.operation(opId).operation,
    watchOperation: ({ opId }, { signal }) => watchOperation(journal, opId, signal),
    watchEvents({ fromCursor, instanceId }, context) {
      // A client may subscribe to an instance that it is about to create.
      const isName = instanceId && !isUlid(instanceId);
      const id = isName ? idOf(read.instance(instanceId)) : instanceId.toUpperCase();
      const after = fromCursor || read.lastCursor();
      checkCursor(journal, after);
      context.responseHeader.set(CURSOR_HEADER, String(after));
      sendHeaders(context);
      return watchEvents(journal, after, id, context.signal);
    },

    ...sleepCalls(services, waker, endpoints),
    ...processCalls(services, reach),
    ...fileCalls(reach),
    ...folderCalls(reach),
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
