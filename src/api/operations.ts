import type { DescMessage, MessageShape } from "@bufbuild/protobuf";
import type { HandlerContext, ServiceImpl } from "@connectrpc/connect";
import { invalid } from "../core/errors.js";
import { isLocalForm } from "../core/image-source.js";
import { DEFAULT_PROJECT } from "../core/projects.js";
import type { Trigger } from "../engine/verb.js";
import type { Endpoints } from "../gateway/endpoints.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import type {
  CreateInstanceRequest,
  NodeAgent,
  Operation,
  UploadImageRequest,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { EventType } from "../gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../host/files.js";
import type { ImageStore } from "../images/image-store.js";
import type { Uploads } from "../images/uploads.js";
import type { Verb } from "../instances/verb.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import type { Journal } from "../journal/journal.js";
import { checkDiskIsLeft } from "../projects/quotas.js";

const MAX_KEY_LENGTH = 256;

export interface OperationNeeds extends Lifecycle {
  journal: Journal;
  images: Pick<ImageStore, "get">;
  uploads: Pick<Uploads, "receive">;
  endpoints?: Endpoints;
}

type Request<Desc extends DescMessage> = MessageShape<Desc> & {
  idempotencyKey: string;
  queueTimeoutMs?: number;
};

/** One project's idempotency keys must neither block another's requests nor find its operations. */
export function ownKeyOf({ isAdmin, seesAll, project }: Caller, key: string): string {
  return isAdmin && (seesAll || project === DEFAULT_PROJECT) ? key : `project ${project}: ${key}`;
}

export type Submitter = ReturnType<typeof submitterFor>;

/** Makes the handlers that hand a caller's requests to the engine. */
export function submitterFor({ journal, engine }: OperationNeeds, caller: Caller) {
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
      return engine.submit(verb, request, {
        key: ownKeyOf(caller, key),
        caller,
        trigger,
        queueMs,
        signal,
      });
    };
  const earlier = (key: string) => journal.read.operationWithKey(ownKeyOf(caller, key))?.operation;
  return Object.assign(submit, { earlier });
}

/** The calls that hand their request to the engine. */
export function operationCalls(needs: OperationNeeds, caller: Caller) {
  const { journal, engine, verbs, uploads, endpoints } = needs;
  const submit = submitterFor(needs, caller);

  /** Gives the trigger for a create. */
  function noteUnservedPorts({ spec, policy }: CreateInstanceRequest): Trigger | undefined {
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
    pullImage: submit(verbs.pull),
    async uploadImage(frames, context) {
      const rest = frames[Symbol.asyncIterator]();
      const first: UploadImageRequest | undefined = (await rest.next()).value;
      if (first?.frame.case !== "open" || !isLocalForm(first.frame.value.image))
        throw invalid(
          "The first frame of an upload must be `open`, with a local form such as oci-archive:FILE.",
        );
      checkDiskIsLeft(journal.read, caller.project);
      const path = await uploads.receive(chunksOf(rest), context.signal);
      const request = first.frame.value;
      const pulling = (async () =>
        submit(verbs.pull, ({ draft }) => {
          draft.notes.uploadPath = path;
        })(request, context))();
      const ended = pulling.then((operation) => engine.untilDone(operation));
      void Promise.allSettled([ended]).then(() => remove(path).catch(() => {}));
      return pulling;
    },
    commitInstance: submit(verbs.commit),
    pushImage: submit(verbs.push),
    createVolume: submit(verbs.createVolume),
    deleteVolume: submit(verbs.deleteVolume),
    exportCapsule: submit(verbs.exportCapsule),
    importCapsule: submit(verbs.importCapsule),
    deleteCapsule: submit(verbs.deleteCapsule),
    resizeInstance: submit(verbs.resize),
    buildTemplate: submit(verbs.buildTemplate),
    removeImage: submit(verbs.removeImage),
    collectGarbage: submit(verbs.collectGarbage),
    createInstance: (request, context) =>
      submit(verbs.create, noteUnservedPorts(request))(request, context),
    runInstance(request, context) {
      const { source } = request;
      const trigger = source.case === "create" ? noteUnservedPorts(source.value) : undefined;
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

async function* chunksOf(frames: AsyncIterator<UploadImageRequest>): AsyncGenerator<Uint8Array> {
  for await (const { frame } of { [Symbol.asyncIterator]: () => frames }) {
    if (frame.case !== "chunk") throw invalid("An upload takes only one `open` frame.");
    yield frame.value;
  }
}
