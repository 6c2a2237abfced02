import type { Instance, Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import { CommandHandle, type SpawnOptions } from "./command-handle.js";
import type { CommandLine } from "./command-line.js";
import type { CallOptions, Connection } from "./connection.js";
import { collect, type ExecOptions, type ExecResult } from "./exec.js";
import { type OperationOptions, perform } from "./operations.js";
import { isReady, neverReady, type ReadyOptions, readyOrAtRest } from "./readiness.js";

export interface StopOptions extends OperationOptions {
  /** The time between SIGTERM and the kill. The default is 10 s, and 0 kills at once. */
  graceSeconds?: number;
}

export interface PauseOptions extends OperationOptions {
  /** Refuses, where the pause would otherwise keep only the disk. The default is false. */
  requireMemory?: boolean;
}

export interface ResumeOptions extends OperationOptions {
  /** Refuses, where the resume would otherwise boot afresh. The default is false. */
  requireMemory?: boolean;
}

/**
 * One instance on a node. The handle holds no state, so it stays good whatever other clients do.
 * Each mutation resolves with its operation once that is DONE; `degraded` there says in what way
 * the result falls short of the request.
 */
export class InstanceHandle {
  readonly id: string;
  readonly #connection: Connection;

  /** @internal Use `Barista.run`, `create` or `connect`. */
  constructor(connection: Connection, id: string) {
    this.id = id;
    this.#connection = connection;
  }

  /** What the instance is like now. */
  get({ signal }: CallOptions = {}): Promise<Instance> {
    const reply = this.#connection.rpc.getInstance({ instanceId: this.id }, { signal });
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
    const request = { instanceId: this.id, requireMemory: options.requireMemory };
    return perform(this.#connection, options, (idempotencyKey, call) =>
      this.#connection.rpc.pauseInstance({ ...request, idempotencyKey }, call),
    );
  }

  /** Goes on from where the instance was paused. */
  resume(options: ResumeOptions = {}): Promise<Operation> {
    const target = { case: "instanceId", value: this.id } as const;
    const request = { target, requireMemory: options.requireMemory };
    return perform(this.#connection, options, (idempotencyKey, call) =>
      this.#connection.rpc.resumeInstance({ ...request, idempotencyKey }, call),
    );
  }

  /** Removes the instance with its memory and its disk. */
  destroy(options: OperationOptions = {}): Promise<Operation> {
    return perform(this.#connection, options, (idempotencyKey, call) =>
      this.#connection.rpc.destroyInstance({ instanceId: this.id, idempotencyKey }, call),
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

  /** Starts a command whose input and output are streams. */
  async spawn(command: CommandLine, options: SpawnOptions = {}): Promise<CommandHandle> {
    return new CommandHandle(this.#connection, this.id, command, options);
  }
}
