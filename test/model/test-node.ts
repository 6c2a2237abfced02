// A node for unit tests: the real one, in the simulated world, with no faults but those that a test
// asks for. Time passes only while a test waits, and the witness holds it to all of its invariants.
import { create } from "@bufbuild/protobuf";
import { createContextValues } from "@connectrpc/connect";
import { expect, onTestFinished } from "vitest";
import { guardedService } from "../../src/api/guard.js";
import { callerOfCall } from "../../src/api/server.js";
import { BaristaError } from "../../src/core/errors.js";
import { newId } from "../../src/core/ids.js";
import { hasEnded } from "../../src/core/states.js";
import {
  ErrorReason,
  type EventType,
  InstanceState,
  NodeAgent,
  type Operation,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { Subnet } from "../../src/network/subnet.js";
import { administrator } from "../../src/projects/callers.js";
import { Simulation } from "./simulation.js";
import { DIGESTS, snapshotIdsIn } from "./stores.js";

const HOUR_MS = 3_600_000;

export async function testNode(): Promise<TestNode> {
  const node = new TestNode();
  onTestFinished(() => expect(node.world.violation).toBeUndefined());
  await node.until(() => node.parts.isServing);
  return node;
}

export class TestNode {
  readonly simulation = new Simulation(1, new Map(), {
    subnet: new Subnet("10.0.0.0/28"),
    eventRetentionMs: HOUR_MS,
  });
  readonly world = Object.assign(this.simulation.world, { readyRate: 1 });
  readonly read = this.simulation.read;
  /** Who makes the calls. */
  caller = administrator("token");
  #service = guardedService(this.parts);

  get parts() {
    return this.simulation.node;
  }

  pass(ms: number): Promise<void> {
    return this.world.clock.advance(ms);
  }

  async until(holds: () => unknown): Promise<void> {
    await this.world.clock.advance(HOUR_MS / 4, () => !!holds());
    if (!holds()) throw new Error(`Gave up waiting for ${holds}`);
  }

  /** Lets time pass until the promise settles. */
  async wait<T>(promise: Promise<T>): Promise<T> {
    let hasSettled = false;
    void Promise.allSettled([promise]).then(() => (hasSettled = true));
    await this.until(() => hasSettled);
    return promise;
  }

  async restart(meanwhile?: () => void): Promise<void> {
    await this.simulation.restart(meanwhile);
    this.#service = guardedService(this.parts);
    await this.until(() => this.parts.isServing);
  }

  /** Hands a request, or a stream of them, to the service. */
  open(method: string, request, signal = new AbortController().signal) {
    const values = createContextValues().set(callerOfCall, this.caller);
    return this.#service[method](request, { signal, values, responseHeader: new Headers() });
  }

  /** Makes the work's calls as another caller. */
  async as<T>(caller, work: () => Promise<T>): Promise<T> {
    const earlier = this.caller;
    this.caller = caller;
    return work().finally(() => (this.caller = earlier));
  }

  /** Begins a call of Contract A, and lets no time pass. */
  async send(method: string, fields: object = {}) {
    const request = create(NodeAgent.method[method].input, { idempotencyKey: newId(), ...fields });
    const call = new AbortController();
    try {
      return await this.open(method, request, call.signal);
    } finally {
      call.abort();
    }
  }

  call(method: string, fields?: object) {
    return this.wait(this.send(method, fields));
  }

  /** The operation once it has ended, in either way, and has tidied up. */
  async ended({ opId }: Operation): Promise<Operation> {
    const stored = () => this.read.operation(opId).operation;
    await this.until(() => hasEnded(stored()));
    await this.pass(20);
    return stored();
  }

  async attempt(method: string, fields?: object): Promise<Operation> {
    return this.ended(await this.call(method, fields));
  }

  async done(method: string, fields?: object): Promise<Operation> {
    const operation = await this.attempt(method, fields);
    if (operation.error) throw BaristaError.of(operation.error);
    return operation;
  }

  /** The reason and the message with which a call is refused, as one text. */
  refusal(method: string, fields?: object): Promise<string> {
    return this.call(method, fields).then(
      () => "It was accepted.",
      ({ reason, message }) => `${ErrorReason[reason]}: ${message}`,
    );
  }

  /** Does the work while the calls to the world that have these names fail. */
  async whileBroken<T>(names: RegExp, work: () => Promise<T>): Promise<T> {
    this.world.broken = names;
    return work().finally(() => (this.world.broken = undefined));
  }

  /** A request to create an instance. */
  newInstance(spec: object = {}, policy?: object) {
    const template = { oci: { image: "app", digest: DIGESTS[1] } };
    return { spec: { instanceId: newId(), template, resources: { memMib: 64n }, ...spec }, policy };
  }

  async create(spec?: object, policy?: object): Promise<string> {
    return (await this.done("createInstance", this.newInstance(spec, policy))).instanceId;
  }

  async run(spec?: object, policy?: object): Promise<string> {
    const instanceId = await this.create(spec, policy);
    await this.start(instanceId);
    return instanceId;
  }

  start = (instanceId: string, rest = {}) => this.done("startInstance", { instanceId, ...rest });
  stop = (instanceId: string, rest = {}) => this.done("stopInstance", { instanceId, ...rest });
  pause = (instanceId: string, rest = {}) => this.done("pauseInstance", { instanceId, ...rest });
  resume = (id: string, rest = {}) => this.done("resumeInstance", { ...resuming(id), ...rest });
  destroy = (instanceId: string, rest = {}) =>
    this.done("destroyInstance", { instanceId, ...rest });
  fork = (source: string, rest = {}) =>
    this.done("forkInstance", { source, targetInstanceId: newId(), ...rest });

  async snapshot(instanceId: string, name = ""): Promise<string> {
    return (await this.done("createSnapshot", { instanceId, name })).snapshotId;
  }

  /** Sets the fields of the policy that are given. */
  update(instanceId: string, policy: object) {
    const paths = Object.keys(policy).map((name) =>
      name.replace(/[A-Z]/g, (it) => `_${it.toLowerCase()}`),
    );
    return this.call("updateInstance", { instanceId, policy, updateMask: { paths } });
  }

  get(instanceId: string) {
    return this.open("getInstance", { instanceId });
  }

  stateOf(instanceId: string): string {
    return InstanceState[this.read.instance(instanceId).instance.state];
  }

  untilState(instanceId: string, state: keyof typeof InstanceState): Promise<void> {
    return this.until(() => this.stateOf(instanceId) === state);
  }

  events(instanceId: string, type: EventType) {
    return this.read.eventsAfter(0n, instanceId, -1).filter((event) => event.type === type);
  }

  /** Whether the instance runs on memory that was restored, as opposed to a boot. */
  wasRestored(instanceId: string): boolean {
    const machine = this.world.machines.get(instanceId);
    return !!machine?.sandbox && !machine.wasBooted;
  }

  /** The snapshots that have files. */
  stored(): string[] {
    return snapshotIdsIn(this.world).sort();
  }
}

export const resuming = (value: string) => ({ target: { case: "instanceId", value } });
export const rollingBack = (value: string) => ({ target: { case: "snapshotId", value } });
