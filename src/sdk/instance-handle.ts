import type { Instance, Operation, Snapshot } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { ProcessInfo } from "../gen/barista/node/v1alpha1/processes_pb.js";
import type { CommandHandle } from "./command-handle.js";
import type { CommandLine } from "./command-line.js";
import {
  type AttachOptions,
  attach,
  type DetachedOptions,
  type SpawnOptions,
  spawn,
  spawnDetached,
} from "./commands.js";
import type { CallOptions, Connection } from "./connection.js";
import { collect, type ExecOptions, type ExecResult } from "./exec.js";
import { type ForkOptions, fork, forkMany } from "./fork.js";
import { InstanceFiles } from "./instance-files.js";
import { type OperationOptions, perform } from "./operations.js";
import { instancePolicy, type PolicyOptions, updateMask } from "./policy.js";
import { isReady, neverReady, type ReadyOptions, readyOrAtRest } from "./readiness.js";
import { type Signal, signalCommand } from "./signals.js";
import { listSnapshots, ownSnapshotId } from "./snapshots.js";

export interface StopOptions extends OperationOptions {
  /** The time between SIGTERM and the kill. The default is 10 s, and 0 kills at once. */
  graceSeconds?: number;
}

export interface PauseOptions extends OperationOptions {
  /** Refuses, where the pause would otherwise keep only the disk. The default is false. */
  requireMemory?: boolean;
  /** Discards the memory, so that the resume boots afresh. The default is false. */
  diskOnly?: boolean;
}

export interface ResumeOptions extends OperationOptions {
  /** Refuses, where the resume would otherwise boot afresh. The default is false. */
  requireMemory?: boolean;
  /** The id or the name of one of this instance's snapshots. The default is its pause. */
  snapshot?: string;
}

export interface SnapshotOptions extends OperationOptions {
  /** Unique within the instance: up to 63 of a-z, 0-9 and inner dashes. The default is none. */
  name?: string;
}

export interface DestroyOptions extends OperationOptions {
  /** Leaves its snapshots on the node. The default is false. */
  keepSnapshots?: boolean;
}

export interface LogOptions extends CallOptions {
  /** Goes on with new output, also across pauses, until the instance stops. The default is false. */
  follow?: boolean;
}

export interface UpdateOptions extends PolicyOptions, CallOptions {}

/**
 * One instance on a node. The handle holds no state, so it stays good whatever other clients do.
 * Each mutation resolves with its operation once that is DONE; `degraded` there says in what way
 * the result falls short of the request.
 */
export class InstanceHandle {
  readonly id: string;
  readonly files: InstanceFiles;
  readonly #connection: Connection;

  /** @internal Use `Barista.run`, `create` or `connect`. */
  constructor(connection: Connection, id: string) {
    this.id = id;
    this.files = new InstanceFiles(connection, id);
    this.#connection = connection;
  }

  /** What the instance is like now. */
  get({ signal }: CallOptions = {}): Promise<Instance> {
    const reply = this.#connection.rpc.getInstance({ instanceId: this.id }, { signal });
    return this.#connection.call(reply);
  }

  /** Changes the settings that are given, at once and in any state, and leaves the others. */
  async update(options: UpdateOptions): Promise<Instance> {
    const change = { policy: instancePolicy(options), updateMask: updateMask(options) };
    const { signal } = options;
    const reply = this.#connection.rpc.updateInstance(
      { instanceId: this.id, ...change },
      { signal },
    );
    return this.#connection.call(reply);
  }

  /** Boots the workload afresh, on the disk as it was left. */
  start(options: OperationOptions = {}): Promise<Operation> {
    return perform(this.#connection, options, (idempotencyKey, call) =>
      this.#connection.rpc.startInstance({ instanceId: this.id, idempotencyKey }, call),
    );
  }

  /** Ends the workload. The disk stays and the memory does not. */
  stop(options: StopOptions = {}): Promise<Operation> {
    const request = { instanceId: this.id, graceSeconds: options.graceSeconds ?? 10 };
    return perform(this.#connection, options, (idempotencyKey, call) =>
      this.#connection.rpc.stopInstance({ ...request, idempotencyKey }, call),
    );
  }

  /** Saves the memory to disk and releases the sandbox. */
  pause(options: PauseOptions = {}): Promise<Operation> {
    const { requireMemory, diskOnly } = options;
    const request = {
      instanceId: this.id,
      requireMemory,
      keepMemory: diskOnly ? false : undefined,
    };
    return perform(this.#connection, options, (idempotencyKey, call) =>
      this.#connection.rpc.pauseInstance({ ...request, idempotencyKey }, call),
    );
  }

  /**
   * Goes on from where the instance was paused. With `snapshot` it rolls a paused or stopped
   * instance back, disk included, and the operation's `snapshotId` holds what that displaced.
   */
  async resume(options: ResumeOptions = {}): Promise<Operation> {
    const target =
      options.snapshot === undefined
        ? ({ case: "instanceId", value: this.id } as const)
        : ({
            case: "snapshotId",
            value: await ownSnapshotId(this.#connection, this.id, options.snapshot, options),
          } as const);
    const request = { target, requireMemory: options.requireMemory };
    return perform(this.#connection, options, (idempotencyKey, call) =>
      this.#connection.rpc.resumeInstance({ ...request, idempotencyKey }, call),
    );
  }

  /**
   * Takes a snapshot while the same sandbox goes on running. The operation gives its `snapshotId`
   * and `frozenMs`. With a name it is `createSnapshot`, because only that call carries one.
   */
  checkpoint(options: SnapshotOptions = {}): Promise<Operation> {
    if (options.name) return this.createSnapshot(options);
    return perform(this.#connection, options, (idempotencyKey, call) =>
      this.#connection.rpc.checkpointInstance({ instanceId: this.id, idempotencyKey }, call),
    );
  }

  /** Takes a snapshot of a running or a paused instance. The operation gives its `snapshotId`. */
  createSnapshot(options: SnapshotOptions = {}): Promise<Operation> {
    const request = { instanceId: this.id, name: options.name };
    return perform(this.#connection, options, (idempotencyKey, call) =>
      this.#connection.rpc.createSnapshot({ ...request, idempotencyKey }, call),
    );
  }

  /** Makes a new instance that goes on from where this one is now, with its memory and its disk. */
  async fork(options: ForkOptions = {}): Promise<InstanceHandle> {
    const id = await fork(this.#connection, { sourceInstanceId: this.id }, options);
    return new InstanceHandle(this.#connection, id);
  }

  /** Makes several forks of the same moment. With a `name` they are NAME-1, NAME-2 and so on. */
  async forkMany(count: number, options: ForkOptions = {}): Promise<InstanceHandle[]> {
    const ids = await forkMany(this.#connection, { sourceInstanceId: this.id }, count, options);
    return ids.map((id) => new InstanceHandle(this.#connection, id));
  }

  /** Lists its snapshots, the oldest first. */
  snapshots({ signal }: CallOptions = {}): Promise<Snapshot[]> {
    return listSnapshots(this.#connection, { instance: this.id, signal });
  }

  /** Removes the instance with its memory, its disk and its snapshots. */
  destroy(options: DestroyOptions = {}): Promise<Operation> {
    const request = { instanceId: this.id, keepSnapshots: options.keepSnapshots };
    return perform(this.#connection, options, (idempotencyKey, call) =>
      this.#connection.rpc.destroyInstance({ ...request, idempotencyKey }, call),
    );
  }

  /** Resolves once the ready command has passed. It throws if the instance is not running. */
  async waitUntilReady(options: ReadyOptions = {}): Promise<void> {
    const instance = await readyOrAtRest(this.#connection, this.id, options);
    if (!isReady(instance)) throw neverReady(instance);
  }

  /** Runs a command and collects its output. An exit code other than 0 is not thrown. */
  exec(command: CommandLine, options: ExecOptions = {}): Promise<ExecResult> {
    return collect((spawnOptions) => this.spawn(command, spawnOptions), options);
  }

  /** Starts a command whose input and output are streams. It outlives this client. */
  async spawn(command: CommandLine, options: SpawnOptions = {}): Promise<CommandHandle> {
    return spawn(this.#connection, this.id, command, options);
  }

  /** Starts a command and leaves it running. It gives the id that `attach` and `kill` take. */
  spawnDetached(command: CommandLine, options: DetachedOptions = {}): Promise<string> {
    return spawnDetached(this.#connection, this.id, command, options);
  }

  /** Joins a command that any client has started, also one that has ended. It waits out a pause. */
  async attach(processId: string, options: AttachOptions = {}): Promise<CommandHandle> {
    return attach(this.#connection, this.id, processId, options);
  }

  /** The commands that run, and those that ended lately, the oldest first. */
  async processes({ signal }: CallOptions = {}): Promise<ProcessInfo[]> {
    const reply = this.#connection.rpc.listProcesses({ instanceId: this.id }, { signal });
    return (await this.#connection.call(reply)).processes;
  }

  /** Signals a command and all that descends from it. The default is SIGTERM. */
  kill(processId: string, signal?: Signal): Promise<void> {
    return signalCommand(this.#connection, { instanceId: this.id, processId }, signal);
  }

  /** The workload's latest output, in any state of the instance. */
  async *logs({ follow, signal }: LogOptions = {}): AsyncGenerator<Uint8Array> {
    const request = { instanceId: this.id, follow };
    const replies = this.#connection.stream(signal, (call) =>
      this.#connection.rpc.readLogs(request, call),
    );
    for await (const { data } of replies) yield data;
  }
}
