import { create, type MessageInitShape } from "@bufbuild/protobuf";
import type { GuestChannel } from "../channel/guest-channel.js";
import { messageOf } from "../core/errors.js";
import {
  type Event,
  EventType,
  InstanceState,
  StopReasonSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import type { Engine } from "../operations/engine.js";
import type { Services } from "../operations/services.js";
import { setReady } from "../operations/transitions.js";
import { stop } from "../operations/verbs/index.js";

const TICK_MS = 1000;
const FIRST_PROBE_GAP_MS = 20;
const READY_PROBE_GAP_MS = 10_000;
const PROBE_TIMEOUT_MS = 2500;

/** Watches each running instance: for its workload's exit, its sandbox's death, and its readiness. */
export function supervise(services: Services, engine: Engine, signal: AbortSignal): void {
  const { journal } = services;
  const watches = new Map<string, AbortController>();

  function update({ type, instanceId, state }: Pick<Event, "type" | "instanceId" | "state">): void {
    if (type !== EventType.STATE_CHANGED) return;
    watches.get(instanceId)?.abort();
    watches.delete(instanceId);
    if (state !== InstanceState.RUNNING || signal.aborted) return;
    const watching = new AbortController();
    watches.set(instanceId, watching);
    new Watch(services, engine, journal.read.instance(instanceId), watching.signal).begin();
  }

  journal.on("event", update);
  for (const record of journal.read.instances([InstanceState.RUNNING])) {
    update({
      type: EventType.STATE_CHANGED,
      instanceId: idOf(record),
      state: InstanceState.RUNNING,
    });
  }
  signal.addEventListener("abort", () => {
    for (const watching of watches.values()) watching.abort();
  });
}

/** The supervision of one instance for one stretch of RUNNING. */
class Watch {
  constructor(
    private readonly services: Services,
    private readonly engine: Engine,
    private readonly record: InstanceRecord,
    /** Aborted when the instance leaves RUNNING, which makes all that was learnt about it stale. */
    private readonly signal: AbortSignal,
  ) {}

  get #guest(): GuestChannel["client"] {
    return this.services.sandboxes.channelTo(this.record).client;
  }

  begin(): void {
    void this.#repeat(() => this.#awaitExit());
    void this.#repeat(() => this.#checkSandbox());
    if (!this.record.bootstrap?.readyCmd.length) return;
    const begunMs = this.services.clock.now();
    void this.#repeat(() => this.#probe(begunMs));
  }

  /** Repeats a check, which says how long to wait before the next. A failure is no verdict. */
  async #repeat(check: () => Promise<number>): Promise<void> {
    const { clock, log } = this.services;
    while (!this.signal.aborted) {
      const waitMs = await check().catch((error) => {
        log.debug({ instanceId: idOf(this.record), error: messageOf(error) }, "check failed");
        return TICK_MS;
      });
      await clock.sleep(waitMs, this.signal).catch(() => {});
    }
  }

  async #awaitExit(): Promise<number> {
    const options = { signal: this.signal };
    for await (const { exit } of this.#guest.watchWorkload({ exitOnly: true }, options)) {
      if (!exit) continue;
      const how = exit.signal ? `was ended by signal ${exit.signal}` : `exited with ${exit.code}`;
      await this.#stop({ exitCode: exit.code, detail: `the workload ${how}` });
    }
    return TICK_MS;
  }

  async #checkSandbox(): Promise<number> {
    const runtime = this.services.sandboxes.runtimeOf(this.record);
    if (!(await runtime.isAlive(idOf(this.record)))) {
      await this.#stop({ detail: "the sandbox is gone: it was killed, or the host restarted" });
    }
    return TICK_MS;
  }

  /** Asks often at first, since most workloads are soon ready, and seldom once the answer is yes. */
  async #probe(begunMs: number): Promise<number> {
    const { journal, clock } = this.services;
    const options = { signal: this.signal, timeoutMs: PROBE_TIMEOUT_MS };
    const { ready } = await this.#guest.health({ runReadyCmd: true }, options);
    const instanceId = idOf(this.record);
    if (ready !== journal.read.instance(instanceId).instance.ready) {
      await journal.commit((tx) => this.signal.aborted || setReady(tx, instanceId, ready));
    }
    if (ready) return READY_PROBE_GAP_MS;
    return Math.min(FIRST_PROBE_GAP_MS + (clock.now() - begunMs) / 10, TICK_MS);
  }

  async #stop(reason: MessageInitShape<typeof StopReasonSchema>): Promise<void> {
    await this.engine.submit(
      stop,
      { instanceId: idOf(this.record) },
      {
        trigger: ({ draft }) => {
          this.signal.throwIfAborted();
          draft.notes.stopReason = create(StopReasonSchema, reason);
        },
      },
    );
  }
}
