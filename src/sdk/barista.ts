import type { MessageInitShape } from "@bufbuild/protobuf";
import { create } from "@bufbuild/protobuf";
import type { CallOptions, Connection } from "../client/connection.js";
import { listInstances, listSnapshots } from "../client/lists.js";
import { type OperationOptions, perform } from "../client/operations.js";
import type { RemoteOptions } from "../client/remote-connection.js";
import { RemoteConnection } from "../client/remote-connection.js";
import { invalid } from "../core/errors.js";
import {
  imageNameOf,
  isLocalForm,
  parseImageSource,
  withAbsolutePath,
} from "../core/image-source.js";
import { EXISTING_STATES } from "../core/states.js";
import { type Image, type Removed, RemovedSchema } from "../gen/barista/node/v1alpha1/images_pb.js";
import type { RunInstanceRequestSchema, Template } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  type DiskUsage,
  type Instance,
  InstanceState,
  type InstanceStats,
  type Member,
  type NodeInfo,
  type OciImageRef,
  OciImageRefSchema,
  type Operation,
  type Snapshot,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Project, UsageRow } from "../gen/barista/node/v1alpha1/projects_pb.js";
import { type BuildOptions, build } from "./build.js";
import { Capsules } from "./capsules.js";
import type { CreateOptions } from "./create-options.js";
import { createRequest } from "./create-options.js";
import { type EventOptions, type EventStream, subscribe } from "./events.js";
import { type ForkOptions, fork, forkRequest } from "./fork.js";
import { InstanceHandle } from "./instance-handle.js";
import type { ReadyOptions } from "./instance-options.js";
import { readyTimeoutOf } from "./instance-options.js";
import { jsonReplies, withJson } from "./json.js";
import { Keys } from "./keys.js";
import { type QuotaOptions, quotaRequest, type UsageOptions, usageRequest } from "./projects.js";
import { Secrets } from "./secrets.js";
import { uploadImage } from "./upload-image.js";
import { Volumes } from "./volumes.js";

export interface BaristaOptions extends RemoteOptions {}

export interface PullOptions extends OperationOptions {
  /** A further name for the image. A name that is in use moves to this image. */
  name?: string;
  /** Fetches only an image that the node does not know yet. The default is false. */
  ifMissing?: boolean;
  /** Over TCP, has the node read a local form on its own host. The default is to send it from here. */
  onNode?: boolean;
}

export interface PushOptions extends OperationOptions {
  /** A registry reference. The default is the image's own name. */
  destination?: string;
}

export interface GarbageOptions extends OperationOptions {
  /** Removes the unneeded images that have a name as well. The default is false. */
  all?: boolean;
}

export interface DrainOptions extends CallOptions {
  /** First moves every instance that can go to the fleet's other nodes. The default is false. */
  evacuate?: boolean;
}

export interface RunOptions extends CreateOptions, ReadyOptions {}

export interface RunFromOptions extends ForkOptions, ReadyOptions {}

export interface ListOptions extends CallOptions {
  /** The default is every state but DESTROYED. An empty list means every state. */
  states?: InstanceState[];
  /** Every pair must match. */
  labels?: Record<string, string>;
}

export interface StatsOptions extends CallOptions {
  /** An id or a name. The default is every instance that is not destroyed. */
  instance?: string;
  /** Every pair must match. */
  labels?: Record<string, string>;
}

export interface SnapshotListOptions extends CallOptions {
  /** An id or a name. The default is every instance. */
  instance?: string;
}

export interface TemplateOptions extends OperationOptions {
  /** Replaces a template that has this name. The default is to refuse. */
  replace?: boolean;
  labels?: Record<string, string>;
}

export interface BuildTemplateOptions extends RunOptions, Pick<TemplateOptions, "replace"> {}

const NOT_DESTROYED = EXISTING_STATES.filter((state) => state !== InstanceState.UNSPECIFIED);

/** A client of one node. Every failure is a BaristaError. An idle client lets the process exit. */
export class Barista implements AsyncDisposable {
  readonly secrets: Secrets;
  readonly keys: Keys;
  readonly volumes: Volumes;
  readonly capsules: Capsules;
  readonly #connection: Connection;

  constructor(options: BaristaOptions = {}) {
    this.#connection = new RemoteConnection(options, [jsonReplies]);
    this.secrets = new Secrets(this.#connection);
    this.volumes = new Volumes(this.#connection);
    this.capsules = new Capsules(this.#connection);
    this.keys = new Keys(this.#connection);
  }

  /** The node's identity, runtimes and resources. */
  info({ signal }: CallOptions = {}): Promise<NodeInfo> {
    return this.#connection.rpc.getNodeInfo({}, { signal });
  }

  /** The memory, CPU time and disk that instances use now. */
  async stats({ instance, labels, signal }: StatsOptions = {}): Promise<InstanceStats[]> {
    const request = { instanceId: instance, labelSelector: labels };
    return (await this.#connection.rpc.getStats(request, { signal })).instances;
  }

  /** The client's project, with its quota and how much of that is taken. */
  project({ signal }: CallOptions = {}): Promise<Project> {
    return this.#connection.rpc.getProject({}, { signal });
  }

  /** Changes the quota of the client's project. This is for the node's administrator. */
  async setQuota(options: QuotaOptions): Promise<Project> {
    return this.#connection.rpc.setQuota(quotaRequest(options), { signal: options.signal });
  }

  /** The CPU time, memory and storage that have been used, by project and label. */
  async usage(options: UsageOptions = {}): Promise<UsageRow[]> {
    return (await this.#connection.rpc.getUsage(usageRequest(options), { signal: options.signal }))
      .rows;
  }

  /** The disk space that the node's data directory uses. */
  diskUsage({ signal }: CallOptions = {}): Promise<DiskUsage> {
    return this.#connection.rpc.getDiskUsage({}, { signal });
  }

  /**
   * Pauses every running instance, however long that takes, and returns the pauses, including any
   * that FAILED. The node resumes those instances when it next starts.
   */
  async drain({ evacuate, signal }: DrainOptions = {}): Promise<Operation[]> {
    return (await this.#connection.rpc.drainNode({ evacuate }, { signal })).operations;
  }

  /** A link that signs one browser in to the web console, as this client. */
  async consoleLink({ signal }: CallOptions = {}): Promise<string> {
    return (await this.#connection.rpc.createConsoleLink({}, { signal })).url;
  }

  /** The nodes of the fleet, or this one alone. */
  async nodes({ signal }: CallOptions = {}): Promise<Member[]> {
    return (await this.#connection.rpc.listNodes({}, { signal })).nodes;
  }

  /** Fetches an image from a registry, or from a local source such as `oci:DIR:TAG`. */
  async pull(image: string, options: PullOptions = {}): Promise<OciImageRef> {
    const { name, ifMissing } = options;
    const request = { image: withAbsolutePath(image, process.cwd()), name, ifMissing };
    const isSent = this.#connection.isOverTcp && !options.onNode && isLocalForm(image);
    const source = isSent && parseImageSource(request.image);
    const operation = await (source && source.kind === "local"
      ? uploadImage(this.#connection, source, options)
      : perform(this.#connection, "pullImage", request, options));
    return create(OciImageRefSchema, operation.image);
  }

  /** Builds the Dockerfile of a folder on this machine, whose files are its context. */
  build(folder: string, options: BuildOptions): Promise<OciImageRef> {
    return build(this.#connection, folder, options);
  }

  /** Makes an image of the files of an instance, a snapshot or a template. It has none of their variables. */
  async commit(source: string, name: string, options: OperationOptions = {}): Promise<OciImageRef> {
    const request = { source, name: imageNameOf(name) };
    return create(
      OciImageRefSchema,
      (await perform(this.#connection, "commitInstance", request, options)).image,
    );
  }

  /** Sends an image to the registry of its name, or of `destination`, and gives its digest there. */
  async push(image: string, options: PushOptions = {}): Promise<OciImageRef> {
    const request = { image, destination: options.destination };
    return create(
      OciImageRefSchema,
      (await perform(this.#connection, "pushImage", request, options)).image,
    );
  }

  /** The images that the node has, with their names and the instances that need them. */
  async images({ signal }: CallOptions = {}): Promise<Image[]> {
    return (await this.#connection.rpc.listImages({}, { signal })).images;
  }

  /**
   * Removes an image by a name, a reference or its digest, or only the name if it has others. It
   * fails if an instance, a snapshot or a template needs the image.
   */
  async removeImage(image: string, options: OperationOptions = {}): Promise<Removed> {
    const request = { image: withAbsolutePath(image, process.cwd()) };
    return removedBy(await perform(this.#connection, "removeImage", request, options));
  }

  /** Removes the steps and the contexts that the project's builds have left. */
  async removeBuildCache(options: OperationOptions = {}): Promise<Removed> {
    return removedBy(await perform(this.#connection, "removeImage", { buildCache: true }, options));
  }

  /** Compacts the snapshots, and removes the pages and the unnamed images that nothing needs. */
  async collectGarbage(options: GarbageOptions = {}): Promise<Removed> {
    return removedBy(
      await perform(this.#connection, "collectGarbage", { all: options.all }, options),
    );
  }

  /** Prepares an instance, pulling its image if the node lacks it. Nothing runs until `start`. */
  async create(image: string, options: CreateOptions = {}): Promise<InstanceHandle> {
    const request = await this.#createRequest(image, options);
    const { instanceId } = await perform(this.#connection, "createInstance", request, options);
    return this.#own(instanceId);
  }

  /**
   * Creates an instance, starts it, and waits until it is ready or its workload has ended with 0.
   * If it does not get that far, the instance is kept and the error names its id.
   */
  async run(image: string, options: RunOptions = {}): Promise<InstanceHandle> {
    return this.#run({ case: "create", value: await this.#createRequest(image, options) }, options);
  }

  /**
   * Makes a new instance from a template or a snapshot, and waits until it is ready. Give a template's
   * name, or a snapshot's id, its name if that is unique, or INSTANCE/NAME.
   */
  async runFrom(source: string, options: RunFromOptions = {}): Promise<InstanceHandle> {
    const value = forkRequest(this.#connection, { sourceSnapshotId: source }, 1, options);
    return this.#run({ case: "fork", value }, options);
  }

  /** Makes forks of a template or a snapshot, as for `runFrom`. Several are named NAME-1, NAME-2 and so on. */
  async forkSnapshot(
    source: string,
    count: number,
    options: ForkOptions = {},
  ): Promise<InstanceHandle[]> {
    const ids = await fork(this.#connection, { sourceSnapshotId: source }, count, options);
    return ids.map((id) => this.#own(id));
  }

  /** Like `forkSnapshot`, but the source may also be an instance. A name that could be either is refused. */
  async fork(source: string, count = 1, options: ForkOptions = {}): Promise<InstanceHandle[]> {
    return (await fork(this.#connection, { source }, count, options)).map((id) => this.#own(id));
  }

  /** Finds an instance by its id or its name, without waking it. */
  async connect(instanceId: string, { signal }: CallOptions = {}): Promise<InstanceHandle> {
    const { spec } = await this.#connection.rpc.getInstance({ instanceId }, { signal });
    return new InstanceHandle(this.#connection, spec?.instanceId ?? instanceId);
  }

  list({ states = NOT_DESTROYED, labels, signal }: ListOptions = {}): Promise<Instance[]> {
    return listInstances(this.#connection, { states, labelSelector: labels }, { signal });
  }

  /** Lists snapshots, the oldest first. */
  snapshots(options: SnapshotListOptions = {}): Promise<Snapshot[]> {
    return listSnapshots(this.#connection, options.instance, options);
  }

  /** Removes a snapshot by its id, its name if that is unique, or INSTANCE/NAME. */
  deleteSnapshot(snapshot: string, options: OperationOptions = {}): Promise<Operation> {
    return perform(this.#connection, "deleteSnapshot", { snapshotId: snapshot }, options);
  }

  /** Saves an instance or a snapshot under a name for `runFrom`. No `destroy` removes a template. */
  createTemplate(name: string, source: string, options: TemplateOptions = {}): Promise<Operation> {
    const { replace, labels } = options;
    return perform(this.#connection, "createTemplate", { name, source, replace, labels }, options);
  }

  /** Runs an image until it is ready, saves that as a template, and destroys the instance. */
  async buildTemplate(
    name: string,
    image: string,
    options: BuildTemplateOptions = {},
  ): Promise<Operation> {
    const source = { case: "create", value: await this.#createRequest(image, options) } as const;
    const run = { source, readyTimeoutMs: readyTimeoutOf(options) };
    const template = { name, replace: options.replace, labels: options.labels };
    return perform(this.#connection, "buildTemplate", { template, run }, options);
  }

  /** Lists the templates by name. */
  async templates({ signal }: CallOptions = {}): Promise<Template[]> {
    return (await this.#connection.rpc.listTemplates({}, { signal })).templates;
  }

  /** Removes a template. The instances that were made from it are not affected. */
  deleteTemplate(name: string, options: OperationOptions = {}): Promise<Operation> {
    return perform(this.#connection, "deleteTemplate", { name }, options);
  }

  /**
   * Subscribes to the node's events. Nothing that happens after this has resolved is missed. The
   * subscription lasts until the loop over it is left or the signal is aborted.
   */
  events(options: EventOptions = {}): Promise<EventStream> {
    return subscribe(this.#connection, options);
  }

  /** An operation as it stands now, whoever submitted it. */
  operation(opId: string, { signal }: CallOptions = {}): Promise<Operation> {
    return this.#connection.rpc.getOperation({ opId }, { signal });
  }

  /** Drops the connection, and with it every call in flight. A later call dials again. */
  close(): void {
    this.#connection.close();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
  }

  async #createRequest(image: string, options: CreateOptions) {
    const { spec, ...request } = createRequest(this.#connection, options);
    const { signal, onProgress, idempotencyKey: key } = options;
    const pull = { signal, onProgress, idempotencyKey: key && `${key}:pull`, ifMissing: true };
    const oci = pinned(image, options.digest) ?? (await this.pull(image, pull));
    return { ...request, spec: { ...spec, template: { oci } } };
  }

  async #run(
    source: MessageInitShape<typeof RunInstanceRequestSchema>["source"],
    options: ReadyOptions & OperationOptions,
  ) {
    const request = { source, readyTimeoutMs: readyTimeoutOf(options) };
    return this.#own((await perform(this.#connection, "runInstance", request, options)).instanceId);
  }

  #own(id: string): InstanceHandle {
    return new InstanceHandle(this.#connection, id, "made");
  }
}

function removedBy({ removed }: Operation): Removed {
  return removed ?? withJson(RemovedSchema, create(RemovedSchema));
}

/** The reference to an image whose digest the caller knows, which therefore needs no pull. */
function pinned(text: string, given: string | undefined): OciImageRef | undefined {
  const [, image = text, digest = given] = /^(.+)@(sha256:[\da-f]{64})$/.exec(text) ?? [];
  if (digest === undefined) return undefined;
  if (given && given !== digest) {
    throw invalid(`The image ${text} and the digest ${given} disagree. Give only one digest.`);
  }
  return create(OciImageRefSchema, { image: withAbsolutePath(image, process.cwd()), digest });
}
