import { EventEmitter } from "node:events";
import type { GuestChannel, GuestEndpoint } from "../channel/guest-channel.js";
import { BaristaError } from "../core/errors.js";
import { required } from "../core/required.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { bootResourcesOf, type InstanceRecord } from "../journal/records.js";
import { changesHeaders, placeholdersOf } from "../network/secret-rules.js";
import type { Runtime, Sandbox } from "../runtimes/runtime.js";

/** Leads from an instance's record to its runtime and to its guest. */
export class Sandboxes extends EventEmitter<{
  /** Comes before a sandbox is ended. */
  end: [instanceId: string];
  /** The workload that this operation has restored can take requests, though the operation has yet to end. */
  serving: [opId: string];
}> {
  readonly #channels = new Map<string, GuestChannel>();
  readonly #unreleased = new Set<string>();
  /** Reads an instance's use of the processor, which goes with its sandbox. It never rejects. */
  sample: (runtime: Runtime, instanceId: string) => Promise<void> = async () => {};

  constructor(
    /** The default runtime comes first. */
    readonly runtimes: Runtime[],
    private readonly openChannel: (endpoint: GuestEndpoint) => GuestChannel,
    /** Gives the certificate of the egress proxy's authority. */
    private readonly authority: () => Promise<string> = async () => "",
  ) {
    super();
  }

  runtimeOf({ instance }: Pick<InstanceRecord, "instance">): Runtime {
    return this.runtimeNamed(instance.runtime);
  }

  runtimeNamed(name: string): Runtime {
    const runtime = this.runtimes.find((it) => it.name === name);
    if (runtime) return runtime;
    throw new BaristaError(
      ErrorReason.SUBSTRATE_UNAVAILABLE,
      `This node was started without the ${name} runtime. "barista doctor" says why.`,
    );
  }

  /** The channel to an instance's guest. Each sandbox gets a new one, and so does each capture. */
  channelTo(record: InstanceRecord): GuestChannel {
    const runtime = this.runtimeOf(record);
    const sandbox = sandboxOf(record);
    const channel =
      this.#channels.get(sandbox.instanceId) ??
      this.openChannel({
        token: sandbox.bootstrap.token,
        connect: (signal) => runtime.connect(sandbox, signal),
        isAlive: () => runtime.isAlive(sandbox.instanceId),
        cpuSeconds: async () => (await runtime.usage(sandbox.instanceId)).cpuSeconds,
      });
    this.#channels.set(sandbox.instanceId, channel);
    return channel;
  }

  /** What the instance's programs must trust. It is empty unless the proxy changes their requests. */
  async authorityFor({ instance }: InstanceRecord): Promise<string> {
    return changesHeaders(instance.spec.network) ? this.authority() : "";
  }

  closeChannel(instanceId: string): void {
    this.#channels.get(instanceId)?.close();
    this.#channels.delete(instanceId);
  }

  /** Ends the instance's sandbox. A destroy also deletes its disk. */
  async end(runtime: Runtime, instanceId: string, how: "release" | "destroy"): Promise<void> {
    this.emit("end", instanceId);
    this.closeChannel(instanceId);
    this.#unreleased.add(instanceId);
    await this.sample(runtime, instanceId);
    await runtime[how](instanceId);
    await this.sample(runtime, instanceId);
    this.#unreleased.delete(instanceId);
  }

  /** Whether the instance may have a sandbox that would not go, and with it the link of its address. */
  isUnreleased(instanceId: string): boolean {
    return this.#unreleased.has(instanceId);
  }
}

export function sandboxOf(record: InstanceRecord): Sandbox {
  const { spec, resources, project } = record.instance;
  const { image, digest } = required(spec.template?.oci, "an instance's image");
  const bootstrap = required(record.bootstrap, "an instance's bootstrap");
  return {
    instanceId: spec.instanceId,
    imageName: image,
    imageDigest: digest,
    resources,
    bootResources: bootResourcesOf(record),
    project,
    mounts: spec.mounts,
    address: record.address,
    guestAddress: record.guestAddress,
    bundleRef: record.bundleRef,
    bootstrap: {
      ...bootstrap,
      mountPaths: spec.mounts.map(({ path }) => path),
      env: { ...bootstrap.env, ...placeholdersOf(spec.network) },
    },
  };
}
