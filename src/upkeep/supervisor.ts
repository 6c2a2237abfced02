import { create, type MessageInitShape } from "@bufbuild/protobuf";
import pLimit, { type LimitFunction } from "p-limit";
import type { GuestClient } from "../channel/guest-channel.js";
import { guestUnreachable } from "../channel/guest-errors.js";
import { isUp, isWaking } from "../core/states.js";
import {
  EventType,
  InstanceState,
  StopReasonSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { describeLimit, limitOfKill, noteLimit } from "../instances/limit-reports.js";
import { setReady } from "../instances/transitions.js";
import { stop } from "../instances/verbs/index.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import type { Limit } from "../runtimes/limits.js";
import { causeOfEnd, limitsOf, reportLimits, type Sightings } from "./limits.js";
import { MemoryDebt } from "./memory-debt.js";
import { type Context, degrade, repeat, TICK_MS } from "./repeat.js";
import { enforceTtl } from "./ttl.js";
import { type Stretch, whileRunning } from "./while-running.js";

const FIRST_PROBE_GAP_MS = 20;
const READY_PROBE_GAP_MS = 10_000;
const PROBE_TIMEOUT_MS = 2500;
const LIMITS_GAP_MS = 3 * TICK_MS;
const HEALTH_TIMEOUT_MS = 20_000;
/** A substrate's view may lag, so one miss does not end an instance. */
const MISSES_FOR_DEATH = 3;

const AT_ONCE = 8;

/** Watches each running instance: its workload's exit, its sandbox's death, its limits, its readiness and its TTL. */
export function supervise(context: Context): void {
  const { journal, activity } = context.services;
  const turns = { substrate: pLimit(AT_ONCE), probe: pLimit(AT_ONCE), limits: pLimit(AT_ONCE) };
  /** These outlast a watch, so that a checkpoint or a pause does not bring the same report again. */
  const sightings = new Map<string, Sightings>();
  const debts = new Map<string, MemoryDebt>();

  journal.on("event", ({ type, instanceId, state }) => {
    if (type !== EventType.STATE_CHANGED) return;
    if (!isUp(state)) {
      activity.forget(instanceId);
      debts.delete(instanceId);
    }
    // Restored memory may hold an idle declaration from before its pause.
    if (isWaking(state)) activity.noteWork(instanceId);
    if (state === InstanceState.STOPPED || state === InstanceState.DESTROYED) {
      sightings.delete(instanceId);
    }
  });
  whileRunning(context, (stretch, record) => {
    const seen: Sightings = sightings.get(idOf(record)) ?? new Map();
    sightings.set(idOf(record), seen);
    const debt = debts.get(idOf(record)) ?? new MemoryDebt();
    debts.set(idOf(record), debt);
    new Watch(stretch, record, turns, seen, debt).begin();
  });
}

/** Stops the instances whose sandboxes ended while no node was watching, as in a power cut. */
export async function stopTheDead(context: Context): Promise<void> {
  const { journal, sandboxes } = context.services;
  const stopping = journal.read.instances([InstanceState.RUNNING]).map(async (record) => {
    if (await sandboxes.runtimeOf(record).isAlive(idOf(record))) return;
    await recordDeath(context, record);
    await context.engine.idle(idOf(record));
  });
  // A substrate that is down gives no verdict. The watches ask it again.
  await Promise.allSettled(stopping);
}

/** The supervision of one instance for one stretch of RUNNING. Its signal aborts when that ends. */
class Watch {
  #misses = 0;
  #isSilent = false;

  constructor(
    private readonly context: Stretch,
    private readonly record: InstanceRecord,
    /** Shared by all watches. Probes have their own turns, so that one that hangs hides no death. */
    private readonly turns: Record<"substrate" | "probe" | "limits", LimitFunction>,
    private readonly sightings: Sightings,
    private readonly debt: MemoryDebt,
  ) {}

  get #guest(): GuestClient {
    return this.context.services.sandboxes.channelTo(this.record).client;
  }

  begin(): void {
    const { context } = this;
    const begunMs = context.services.clock.now();
    void enforceTtl(context, idOf(this.record));
    void context.settled.then(() => repeat(context, "workload", TICK_MS, () => this.#awaitExit()));
    void repeat(context, "sandbox", TICK_MS, () => this.#checkSandbox());
    if (context.services.sandboxes.runtimeOf(this.record).reviewMemoryLoan) {
      void context.settled.then(() =>
        repeat(context, "memory", TICK_MS, () => this.#collectDebt()),
      );
    }
    context.services.clock.sleep(LIMITS_GAP_MS, context.signal).then(
      () => repeat(context, "limits", LIMITS_GAP_MS, () => this.#checkLimits()),
      () => {},
    );
    if (!this.record.bootstrap?.readyCmd.length) return;
    void repeat(context, "readiness", TICK_MS, () => this.#probe(begunMs));
  }

  async #awaitExit(): Promise<void> {
    const { services, signal } = this.context;
    try {
      const news = this.#guest.watchWorkload({ exitOnly: true }, { signal });
      for await (const { exit, killedFor } of news) {
        await this.#reportKill(limitOfKill(killedFor));
        if (!exit) continue;
        const how = exit.signal ? `was ended by signal ${exit.signal}` : `exited with ${exit.code}`;
        const known = limitOfKill(exit.killedFor);
        const cause = exit.code !== 0 && (await causeOfEnd(services, this.record, known));
        const detail = `the workload ${how}${cause ? `, after the instance ${cause}` : ""}`;
        const reason = { exitCode: exit.code, detail };
        return void (await recordStop(this.context, this.record, reason));
      }
    } catch {
      signal.throwIfAborted();
      await this.#checkGuest();
    }
  }

  async #reportKill(limit: Limit | undefined): Promise<void> {
    if (!limit) return;
    const { services } = this.context;
    await noteLimit(services.journal, idOf(this.record), limit, services.clock.now());
    await reportLimits(services, this.record, [limit], this.sightings);
  }

  async #collectDebt(): Promise<void> {
    if (await this.debt.collect(this.context, this.record)) return;
    const detail = `the sandbox was ended, after ${describeLimit(this.record, "memory")}`;
    await recordStop(this.context, this.record, { detail });
  }

  /** Says once that a live sandbox's guest does not answer. Its memory may be fine, so nothing more is done. */
  async #checkGuest(): Promise<void> {
    const { services, signal } = this.context;
    try {
      await this.#guest.health({}, { signal, timeoutMs: HEALTH_TIMEOUT_MS });
      this.#isSilent = false;
    } catch (error) {
      if (this.#isSilent || !(await this.#isAlive()) || signal.aborted) return;
      const message = `GUEST_UNREACHABLE: ${guestUnreachable(error).message}`;
      await degrade(services, idOf(this.record), message);
      this.#isSilent = true;
    }
  }

  async #checkSandbox(): Promise<void> {
    this.#misses = (await this.#isAlive()) ? 0 : this.#misses + 1;
    if (this.#misses >= MISSES_FOR_DEATH) await recordDeath(this.context, this.record);
  }

  async #checkLimits(): Promise<void> {
    const { services, signal } = this.context;
    const limits = await this.turns.limits(() => limitsOf(services, this.record));
    if (!signal.aborted) await reportLimits(services, this.record, limits, this.sightings);
  }

  #isAlive(): Promise<boolean> {
    const runtime = this.context.services.sandboxes.runtimeOf(this.record);
    return this.turns.substrate(() => runtime.isAlive(idOf(this.record)));
  }

  /** Asks often at first, since most workloads are soon ready, and seldom once the answer is yes. */
  async #probe(begunMs: number): Promise<number> {
    const { services, signal } = this.context;
    const { journal, clock } = services;
    const options = { signal, timeoutMs: PROBE_TIMEOUT_MS };
    const ask = () => {
      signal.throwIfAborted();
      return this.#guest.health({ runReadyCmd: true }, options);
    };
    const reply = await this.turns.probe(ask).catch(() => undefined);
    if (!reply) return TICK_MS;
    const instanceId = idOf(this.record);
    if (reply.ready !== journal.read.instance(instanceId).instance.ready) {
      await journal.commit((tx) => signal.aborted || setReady(tx, instanceId, reply.ready));
    }
    if (reply.ready) return READY_PROBE_GAP_MS;
    return Math.min(FIRST_PROBE_GAP_MS + (clock.now() - begunMs) / 10, TICK_MS);
  }
}

async function recordDeath(context: Context, record: InstanceRecord) {
  const cause = await causeOfEnd(context.services, record);
  const detail = `the sandbox is gone: it ${cause ?? "was killed, or the host restarted"}`;
  return recordStop(context, record, { detail });
}

function recordStop(
  { engine, signal }: Context,
  record: InstanceRecord,
  reason: MessageInitShape<typeof StopReasonSchema>,
) {
  return engine.submit(
    stop,
    { instanceId: idOf(record) },
    {
      trigger({ draft }) {
        signal.throwIfAborted();
        draft.notes.stopReason = create(StopReasonSchema, reason);
      },
    },
  );
}
