import { setTimeout } from "node:timers/promises";
import { type Client, ConnectError } from "@connectrpc/connect";
import { ulid } from "ulid";
import {
  type Event,
  type Instance,
  type InstanceState,
  type NodeAgent,
  type Operation,
  OperationState,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";

export const key = () => ({ idempotencyKey: ulid() });

/** Short forms of Contract A's calls. A verb waits for its operation, and throws if that fails. */
export class Driver {
  api!: Client<typeof NodeAgent>;

  /** The operation once it has ended, in either way. */
  async settle(submitted: Operation | Promise<Operation>) {
    let latest = await submitted;
    for await (latest of this.api.watchOperation({ opId: latest.opId }));
    return latest;
  }

  async done(submitted: Operation | Promise<Operation>) {
    const operation = await this.settle(submitted);
    if (operation.state === OperationState.DONE) return operation;
    throw new Error(
      `${operation.kind} failed at ${operation.currentStep}: ${operation.error?.message}`,
    );
  }

  async pull(image: string) {
    return (await this.done(this.api.pullImage({ image, ...key() }))).image;
  }

  /** A spec with a new id. */
  async spec(image: string, rest = {}) {
    return { instanceId: ulid(), template: { oci: await this.pull(image) }, ...rest };
  }

  async create(image: string, rest = {}, request = {}) {
    const spec = await this.spec(image, rest);
    await this.done(this.api.createInstance({ spec, ...key(), ...request }));
    return spec.instanceId;
  }

  /** Creates and starts an instance, waits until it is ready, and returns its id. */
  async run(image: string, rest = {}, request = {}) {
    const id = await this.create(image, rest, request);
    await this.start(id);
    await this.untilReady(id);
    return id;
  }

  start(instanceId: string) {
    return this.done(this.api.startInstance({ instanceId, ...key() }));
  }

  stop(instanceId: string, graceSeconds = 5) {
    return this.done(this.api.stopInstance({ instanceId, graceSeconds, ...key() }));
  }

  pause(instanceId: string, rest = {}) {
    return this.done(this.api.pauseInstance({ instanceId, ...key(), ...rest }));
  }

  resume(value: string, rest = {}) {
    return this.done(
      this.api.resumeInstance({ target: { case: "instanceId", value }, ...key(), ...rest }),
    );
  }

  /** Rolls the snapshot's instance back to it. */
  resumeSnapshot(value: string, rest = {}) {
    return this.resume("", { target: { case: "snapshotId", value }, ...rest });
  }

  checkpoint(instanceId: string) {
    return this.done(this.api.checkpointInstance({ instanceId, ...key() }));
  }

  /** Takes a snapshot, and returns its id. */
  async snapshot(instanceId: string, name = "") {
    return (await this.done(this.api.createSnapshot({ instanceId, name, ...key() }))).snapshotId;
  }

  async snapshots(instanceId: string) {
    return (await this.api.listSnapshots({ instanceId })).snapshots;
  }

  /** The operation of a fork of a snapshot, or of the instance in `rest`. */
  fork(sourceSnapshotId: string, rest = {}) {
    const request = { sourceSnapshotId, targetInstanceId: ulid(), ...key(), ...rest };
    return this.done(this.api.forkInstance(request));
  }

  gc() {
    return this.done(this.api.collectGarbage(key()));
  }

  deleteSnapshot(snapshotId: string) {
    return this.done(this.api.deleteSnapshot({ snapshotId, ...key() }));
  }

  /** Sets the fields of the policy that are given. */
  update(instanceId: string, policy: object) {
    const paths = Object.keys(policy).map((name) =>
      name.replace(/[A-Z]/g, (it) => `_${it.toLowerCase()}`),
    );
    return this.api.updateInstance({ instanceId, policy, updateMask: { paths } });
  }

  destroy(instanceId: string, rest = {}) {
    return this.done(this.api.destroyInstance({ instanceId, ...key(), ...rest }));
  }

  get(instanceId: string) {
    return this.api.getInstance({ instanceId });
  }

  until(instanceId: string, isSo: (instance: Instance) => boolean) {
    return eventually(async () => {
      const instance = await this.get(instanceId);
      return isSo(instance) && instance;
    });
  }

  untilReady(instanceId: string) {
    return this.until(instanceId, ({ ready }) => ready);
  }

  untilState(instanceId: string, wanted: InstanceState) {
    return this.until(instanceId, ({ state }) => state === wanted);
  }

  async exec(instanceId: string, cmd: string[], { stdin = "", ...start } = {}) {
    async function* frames() {
      yield { frame: { case: "start", value: { instanceId, cmd, ...start } } } as const;
      if (stdin) yield { frame: { case: "stdin", value: Buffer.from(stdin) } } as const;
    }
    const result = { stdout: "", stderr: "", code: Number.NaN };
    for await (const { frame } of this.api.exec(frames())) {
      if (frame.case === "stdout" || frame.case === "stderr")
        result[frame.case] += Buffer.from(frame.value);
      if (frame.case === "exit") result.code = frame.value.code;
    }
    return result;
  }

  /** Runs a shell line that must succeed, and returns what it printed. */
  async sh(instanceId: string, line: string) {
    const { stdout, stderr, code } = await this.exec(instanceId, ["sh", "-c", line]);
    if (code !== 0) throw new Error(`"${line}" exited with ${code}: ${stderr}${stdout}`);
    return stdout.trim();
  }

  /** The instance's events so far, up to the first that satisfies `isLast`. */
  async events(instanceId: string, isLast: (event: Event) => boolean) {
    const events: Event[] = [];
    const leaving = new AbortController();
    for await (const event of this.api.watchEvents({ instanceId, fromCursor: 1n }, leaving)) {
      if (events.push(event) && isLast(event)) break;
    }
    leaving.abort();
    return events;
  }

  /** The events of an operation that has ended. */
  async eventsOf({ instanceId, opId }: Operation) {
    const isEnd = (event: Event) => event.opId === opId && /^(done|failed)$/.test(event.message);
    return (await this.events(instanceId, isEnd)).filter((event) => event.opId === opId);
  }
}

/** Waits until `probe` gives something truthy. The limit only turns a hang into a failure. */
export async function eventually<T>(probe: () => Promise<T> | T) {
  for (const started = Date.now(); Date.now() - started < 180_000; ) {
    const result = await probe();
    if (result) return result as Exclude<T, false | undefined | null>;
    // Probes take the processor from what they wait for, so a long wait has fewer of them.
    await setTimeout(Math.min(20 + (Date.now() - started) / 10, 150));
  }
  throw new Error(`Gave up waiting for ${probe}`);
}

/** The status and the reason with which a call is refused. */
export async function refusal(call: Promise<unknown>) {
  const error = ConnectError.from(
    await call.then(
      () => Promise.reject(new Error("It was accepted.")),
      (e) => e,
    ),
  );
  const reason = error.metadata.get("barista-reason")?.replace("ERROR_REASON_", "");
  return { code: error.code, reason, message: error.rawMessage };
}
