import type { Duplex } from "node:stream";
import type { CallOptions, Connection } from "../client/connection.js";
import { listSnapshots } from "../client/lists.js";
import { type OperationOptions, perform } from "../client/operations.js";
import { required } from "../core/required.js";
import type { Destination } from "../gen/barista/node/v1alpha1/network_pb.js";
import type {
  Endpoint,
  Instance,
  Operation,
  Snapshot,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { OperationSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { ProcessInfo } from "../gen/barista/node/v1alpha1/processes_pb.js";
import type { CommandLine } from "./commands/command-line.js";
import { collect, type ExecOptions, type ExecResult } from "./commands/exec.js";
import type { CommandHandle } from "./commands/handle.js";
import { type Signal, signalCommand } from "./commands/signals.js";
import {
  type AttachOptions,
  attach,
  type DetachedOptions,
  type SpawnOptions,
  spawn,
  spawnDetached,
} from "./commands/spawn.js";
import { type EventOptions, type EventStream, subscribe } from "./events.js";
import { InstanceFiles } from "./files/instance-files.js";
import { type ForkOptions, fork } from "./fork.js";
import { dial } from "./forward.js";
import type {
  DestroyOptions,
  LogOptions,
  PauseOptions,
  ReadyOptions,
  ResumeOptions,
  RollbackOptions,
  SnapshotOptions,
  StopOptions,
  UpdateOptions,
} from "./instance-options.js";
import { readyTimeoutOf } from "./instance-options.js";
import { withJson } from "./json.js";
import { type KeepAwakeOptions, LeaseHandle, type LeaseOptions, setLease } from "./lease-handle.js";
import { networkChange } from "./network.js";
import { instancePolicy, portChanges, portNumber, timestampOf, updateMask } from "./policy.js";
import { hasSizes, resourcesOf } from "./sizes.js";
import { wholeNumber } from "./whole-number.js";

/**
 * One instance on a node. The handle holds no state, so it stays valid whatever other clients do.
 * Each mutation resolves with its operation once that is DONE. Its `degraded` says how the result
 * falls short of the request, and its `opId` is empty if the instance was in that state already.
 */
export class InstanceHandle implements AsyncDisposable {
  readonly id: string;
  readonly files: InstanceFiles;
  readonly #connection: Connection;
  readonly #isOwn: boolean;

  /** @internal Use `Barista.run`, `create` or `connect`. */
  constructor(connection: Connection, id: string, origin: "made" | "found" = "found") {
    this.id = id;
    this.#isOwn = origin === "made";
    this.files = new InstanceFiles(connection, id);
    this.#connection = connection;
  }

  /** The instance's current state and settings. */
  get({ signal }: CallOptions = {}): Promise<Instance> {
    return this.#connection.rpc.getInstance({ instanceId: this.id }, { signal });
  }

  /**
   * Changes the settings that are given, at once and in any state, and leaves the others. Sizes can only
   * grow, which is an operation that `onProgress` shows.
   */
  async update(options: UpdateOptions): Promise<Instance> {
    const { labels, removeLabels, env, signal } = options;
    const instanceId = this.id;
    const network = networkChange(options);
    const request = {
      ...{ instanceId, labels, removeLabels, env, ...network },
      policy: instancePolicy(options),
      updateMask: updateMask(options),
      portChanges: portChanges(options),
    };
    const update = () => this.#connection.rpc.updateInstance(request, { signal });
    if (!hasSizes(options)) return update();
    const { vcpu, memMib, diskMib, signal: _, onProgress, idempotencyKey, ...others } = options;
    if (Object.values(others).some((it) => it !== undefined)) await update();
    await perform(
      this.#connection,
      "resizeInstance",
      { instanceId, resources: resourcesOf(options) },
      options,
    );
    return this.get({ signal });
  }

  /** A TCP connection to any of its ports, which resumes it and keeps it awake. A pause cuts that. */
  dial(port: number, { signal }: CallOptions = {}): Promise<Duplex> {
    return dial(this.#connection, this.id, port, signal);
  }

  /** Sets the one alarm, which resumes or starts the instance. `null` clears it. */
  async wakeAt(time: Date | null, { signal }: CallOptions = {}): Promise<Instance> {
    const request = { instanceId: this.id, wakeAt: timestampOf("The alarm's time", time) };
    return this.#connection.rpc.setWake(request, { signal });
  }

  /** Holds off the TTL and idle declarations until the lease is released, or this client dies. */
  keepAwake(options: KeepAwakeOptions = {}): Promise<LeaseHandle> {
    return LeaseHandle.take(this.#connection, this.id, options);
  }

  /** Takes a lease for a fixed time of at most a day, which outlives this client. 0 ends that lease. */
  keepAwakeFor(seconds: number, options: LeaseOptions = {}): Promise<Instance> {
    return setLease(this.#connection, this.id, seconds, options);
  }

  /** Where the gateway serves a published port, and the token that opens it. */
  async endpoint(port: number, { signal }: CallOptions = {}): Promise<Endpoint> {
    const request = { instanceId: this.id, port: portNumber(port) };
    return this.#connection.rpc.getEndpoint(request, { signal });
  }

  /** What it has reached and was refused, the latest last. It fails unless it uses the egress proxy. */
  async connections({ signal }: CallOptions = {}): Promise<Destination[]> {
    return (await this.#connection.rpc.listConnections({ instanceId: this.id }, { signal }))
      .destinations;
  }

  /** Cold boots the workload, on the disk as it was left. */
  start(options: OperationOptions = {}): Promise<Operation> {
    return perform(this.#connection, "startInstance", { instanceId: this.id }, options).then(
      markIfSkipped,
    );
  }

  /** Ends the workload, and keeps the disk but not the memory. A paused instance is resumed first. */
  async stop({ graceSeconds = 10, ...options }: StopOptions = {}): Promise<Operation> {
    const request = {
      instanceId: this.id,
      graceSeconds: wholeNumber("graceSeconds", graceSeconds),
    };
    return perform(this.#connection, "stopInstance", request, options).then(markIfSkipped);
  }

  /** Saves the memory to disk, and ends the sandbox or keeps it in standby. */
  async pause(given: PauseOptions = {}): Promise<Operation> {
    const { requireMemory, diskOnly, standbySeconds, ...options } = given;
    wholeNumber("standbySeconds", standbySeconds);
    const request = { instanceId: this.id, requireMemory, keepMemory: !diskOnly, standbySeconds };
    return perform(this.#connection, "pauseInstance", request, options).then(markIfSkipped);
  }

  /** Continues from where the instance was paused. */
  resume({ snapshot, ...options }: ResumeOptions = {}): Promise<Operation> {
    if (snapshot !== undefined) return this.#rollBack(snapshot, false, options);
    const target = { case: "instanceId", value: this.id } as const;
    const request = { target, requireMemory: options.requireMemory };
    return perform(this.#connection, "resumeInstance", request, options).then(markIfSkipped);
  }

  /**
   * Restores the memory and the disk of one of its snapshots, given by id or name, and runs it. This
   * works from any state. The state that it replaces is kept as the operation's `snapshotId`.
   */
  rollback(snapshot: string, options: RollbackOptions = {}): Promise<Operation> {
    return this.#rollBack(snapshot, true, options);
  }

  /**
   * Takes a snapshot while the same sandbox goes on running. The operation has its `snapshotId`
   * and `frozenMs`. With a name, it is `createSnapshot`.
   */
  checkpoint(options: SnapshotOptions = {}): Promise<Operation> {
    if (options.name) return this.createSnapshot(options);
    return perform(this.#connection, "checkpointInstance", { instanceId: this.id }, options);
  }

  /** Takes a snapshot of a running, paused or stopped instance. The operation has its `snapshotId`. */
  createSnapshot({ name, ...options }: SnapshotOptions = {}): Promise<Operation> {
    return perform(this.#connection, "createSnapshot", { instanceId: this.id, name }, options);
  }

  /** Makes a new instance that continues from where this one is now, with its memory and its disk. */
  async fork(options: ForkOptions = {}): Promise<InstanceHandle> {
    return required((await this.forkMany(1, options))[0], "the fork");
  }

  /** Makes several forks of the same moment. With a `name` they are NAME-1, NAME-2 and so on. */
  async forkMany(count: number, options: ForkOptions = {}): Promise<InstanceHandle[]> {
    const ids = await fork(this.#connection, { sourceInstanceId: this.id }, count, options);
    return ids.map((id) => new InstanceHandle(this.#connection, id, "made"));
  }

  /** Resolves once the node's bucket has the instance as it is now. One that runs is checkpointed for that. */
  backUp({ signal }: CallOptions = {}): Promise<Instance> {
    return this.#connection.rpc.backUpInstance({ instanceId: this.id }, { signal });
  }

  /** Takes it to the node of this id, address or host name, or else to any that has room. */
  move(node?: string, options: OperationOptions = {}): Promise<Operation> {
    return perform(this.#connection, "moveInstance", { instanceId: this.id, node }, options).then(
      markIfSkipped,
    );
  }

  /** Brings a held instance back, at rest, from its last upload. You vouch that it runs nowhere. */
  recover({ signal }: CallOptions = {}): Promise<Instance> {
    return this.#connection.rpc.recoverInstance({ instanceId: this.id }, { signal });
  }

  /** Lists its snapshots, the oldest first. */
  snapshots(options: CallOptions = {}): Promise<Snapshot[]> {
    return listSnapshots(this.#connection, this.id, options);
  }

  /** Removes the instance with its memory, its disk and its snapshots. */
  destroy({ keepSnapshots, ...options }: DestroyOptions = {}): Promise<Operation> {
    return perform(
      this.#connection,
      "destroyInstance",
      { instanceId: this.id, keepSnapshots },
      options,
    );
  }

  /** Destroys an instance that this handle made. One from `connect` is left as it is. */
  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#isOwn) await this.destroy();
  }

  /** Resolves once the ready command has passed. It throws if the instance is not running. */
  async waitUntilReady(options: ReadyOptions = {}): Promise<void> {
    const request = { instanceId: this.id, timeoutMs: readyTimeoutOf(options) };
    await this.#connection.rpc.waitUntilReady(request, { signal: options.signal });
  }

  /** Runs a command and collects its output. An exit code other than 0 is not thrown. */
  exec(command: CommandLine, options: ExecOptions = {}): Promise<ExecResult> {
    return collect((spawnOptions) => this.spawn(command, spawnOptions), options);
  }

  /** Starts a command whose input and output are streams. It outlives this client. */
  async spawn(command: CommandLine, options: SpawnOptions = {}): Promise<CommandHandle> {
    return spawn(this.#connection, this.id, command, options);
  }

  /** Starts a command and leaves it running. It returns the id that `attach` and `kill` take. */
  spawnDetached(command: CommandLine, options: DetachedOptions = {}): Promise<string> {
    return spawnDetached(this.#connection, this.id, command, options);
  }

  /**
   * Joins a command that any client has started, also one that has ended. If the instance is paused, it
   * waits for a resume, or causes one if the instance has `wakeOnUse`.
   */
  async attach(processId: string, options: AttachOptions = {}): Promise<CommandHandle> {
    return attach(this.#connection, this.id, processId, options);
  }

  /** The running and the recently ended commands, the oldest first. Asking does not restart the TTL. */
  async processes({ signal }: CallOptions = {}): Promise<ProcessInfo[]> {
    return (await this.#connection.rpc.listProcesses({ instanceId: this.id }, { signal }))
      .processes;
  }

  /** Signals a command and all that descends from it. The default is SIGTERM. */
  kill(processId: string, signal?: Signal, options: CallOptions = {}): Promise<void> {
    return signalCommand(this.#connection, { instanceId: this.id, processId }, signal, options);
  }

  /** Subscribes to its events, as `Barista.events` does to the node's. */
  events(options: Omit<EventOptions, "instance"> = {}): Promise<EventStream> {
    return subscribe(this.#connection, { ...options, instance: this.id });
  }

  /** The workload's latest output, in any state of the instance. */
  async *logs({ follow, signal }: LogOptions = {}): AsyncGenerator<Uint8Array> {
    const request = { instanceId: this.id, follow };
    const replies = this.#connection.stream(signal, (call) =>
      this.#connection.rpc.readLogs(request, call),
    );
    for await (const { data } of replies) yield data;
  }

  #rollBack(snapshot: string, fromAnyState: boolean, options: RollbackOptions): Promise<Operation> {
    // With the instance before it, the node refuses a snapshot that belongs to another.
    const target = { case: "snapshotId", value: `${this.id}/${snapshot.trim()}` } as const;
    const request = { target, fromAnyState, requireMemory: options.requireMemory };
    return perform(this.#connection, "resumeInstance", request, options);
  }
}

/** An operation has no steps if there was nothing to do. Callers tell that by an empty `opId`. */
function markIfSkipped(operation: Operation): Operation {
  return operation.steps.length > 0
    ? operation
    : withJson(OperationSchema, { ...operation, opId: "" });
}
