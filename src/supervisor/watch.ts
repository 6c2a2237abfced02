import type { MessageInitShape } from "@bufbuild/protobuf";
import { create } from "@bufbuild/protobuf";
import type { LimitFunction } from "p-limit";
import type { GuestClient } from "../channel/guest-channel.js";
import { guestUnreachable } from "../channel/guest-errors.js";
import { SECOND_MS } from "../core/background.js";
import type { Trigger } from "../engine/verb.js";
import { StopReasonSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import { setReady } from "../instances/admission/transitions.js";
import { describeLimit, limitOfKill, noteLimit } from "../instances/limit-reports.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import type { Journal } from "../journal/journal.js";
import type { InstanceRecord } from "../journal/records.js";
import { idOf } from "../journal/records.js";
import type { Limit } from "../runtimes/limits.js";
import type { LimitReporter } from "./limits.js";
import { causeOfEnd, limitsOf } from "./limits.js";
import type { MemoryDebt } from "./memory-debt.js";
import type { Running } from "./while-running.js";

const FIRST_PROBE_GAP_MS = 20;
const READY_PROBE_GAP_MS = 10_000;
const PROBE_TIMEOUT_MS = 2500;
const LIMITS_GAP_MS = 3 * SECOND_MS;
const HEALTH_TIMEOUT_MS = 20_000;
/** A substrate's view may lag, so one miss does not end an instance. */
const MISSES_FOR_DEATH = 3;

export interface WatchNeeds extends Lifecycle {
  journal: Journal;
  sandboxes: Sandboxes;
}

/** Notices a running instance's exit, its sandbox's death, its limits and its readiness. */
export class Watch {
  #misses = 0;
  #isSilent = false;

  constructor(
    private readonly needs: WatchNeeds,
    private readonly running: Running,
    /** Shared by all watches. Probes have their own turns, so that one that hangs hides no death. */
    private readonly turns: Record<"substrate" | "probe" | "limits", LimitFunction>,
    private readonly limits: LimitReporter,
    private readonly debt: MemoryDebt,
  ) {}

  get #guest(): GuestClient {
    return this.needs.sandboxes.channelTo(this.running.record).client;
  }

  begin(): void {
    const { record, background, settled } = this.running;
    const begunMs = background.clock.now();
    void settled.then(() => background.repeat("workload", SECOND_MS, () => this.#awaitExit()));
    void background.repeat("sandbox", SECOND_MS, () => this.#checkSandbox());
    if (this.needs.sandboxes.runtimeOf(record).reviewMemoryLoan) {
      void settled.then(() => background.repeat("memory", SECOND_MS, () => this.#collectDebt()));
    }
    void background
      .sleep(LIMITS_GAP_MS)
      .then(() => background.repeat("limits", LIMITS_GAP_MS, () => this.#checkLimits()));
    if (!record.bootstrap?.readyCmd.length) return;
    const probe = () => background.repeat("readiness", SECOND_MS, () => this.#probe(begunMs));
    // No request waits for the probe of a workload that has stayed ready.
    void (record.instance.ready ? settled.then(probe) : probe());
  }

  async #awaitExit(): Promise<void> {
    const { record, background } = this.running;
    const { signal } = background;
    try {
      for await (const { exit, killedFor } of this.#guest.watchWorkload(
        { exitOnly: true },
        { signal },
      )) {
        await this.#reportKill(limitOfKill(killedFor));
        // The agent in a fork's memory may have booted without stays_up, and then reports the end.
        if (!exit || record.bootstrap?.staysUp) continue;
        const how = exit.signal ? `was ended by signal ${exit.signal}` : `exited with ${exit.code}`;
        const cause =
          exit.code !== 0 &&
          (await causeOfEnd(this.needs.sandboxes, record, limitOfKill(exit.killedFor)));
        const detail = `the workload ${how}${cause ? `, after the instance ${cause}` : ""}`;
        return await recordStop(this.needs, record, { exitCode: exit.code, detail }, signal);
      }
    } catch {
      signal.throwIfAborted();
      await this.#checkGuest();
    }
  }

  async #reportKill(limit: Limit | undefined): Promise<void> {
    if (!limit) return;
    const { record, background } = this.running;
    await noteLimit(this.needs.journal, idOf(record), limit, background.clock.now());
    await this.limits.report(record, [limit]);
  }

  async #collectDebt(): Promise<void> {
    if (await this.debt.collect(this.needs, this.running)) return;
    const { record, background } = this.running;
    const detail = `the sandbox was ended, after ${describeLimit(record, "memory")}`;
    await recordStop(this.needs, record, { detail }, background.signal);
  }

  /** Says once that a live sandbox's guest does not answer. Its memory may be fine, so nothing more is done. */
  async #checkGuest(): Promise<void> {
    const { signal } = this.running.background;
    try {
      await this.#guest.health({}, { signal, timeoutMs: HEALTH_TIMEOUT_MS });
      this.#isSilent = false;
    } catch (error) {
      if (this.#isSilent || !(await this.#isAlive()) || signal.aborted) return;
      await this.needs.journal.degrade(
        idOf(this.running.record),
        `GUEST_UNREACHABLE: ${guestUnreachable(error).message}`,
      );
      this.#isSilent = true;
    }
  }

  async #checkSandbox(): Promise<void> {
    const { record, background } = this.running;
    this.#misses = (await this.#isAlive()) ? 0 : this.#misses + 1;
    if (this.#misses >= MISSES_FOR_DEATH) await recordDeath(this.needs, record, background.signal);
  }

  async #checkLimits(): Promise<void> {
    const { record, background } = this.running;
    const limits = await this.turns.limits(() => limitsOf(this.needs.sandboxes, record));
    if (!background.signal.aborted) await this.limits.report(record, limits);
  }

  #isAlive(): Promise<boolean> {
    const { record } = this.running;
    const runtime = this.needs.sandboxes.runtimeOf(record);
    return this.turns.substrate(() => runtime.isAlive(idOf(record)));
  }

  /** Asks often at first, since most workloads are soon ready, and seldom once the answer is yes. */
  async #probe(begunMs: number): Promise<number> {
    const { journal } = this.needs;
    const { clock, signal } = this.running.background;
    const ask = () => {
      signal.throwIfAborted();
      return this.#guest.health({ runReadyCmd: true }, { signal, timeoutMs: PROBE_TIMEOUT_MS });
    };
    const reply = await this.turns.probe(ask).catch(() => undefined);
    if (!reply) return SECOND_MS;
    const instanceId = idOf(this.running.record);
    if (reply.ready !== journal.read.instance(instanceId).instance.ready) {
      await journal.commit((tx) => signal.aborted || setReady(tx, instanceId, reply.ready));
    }
    if (reply.ready) return READY_PROBE_GAP_MS;
    return Math.min(FIRST_PROBE_GAP_MS + (clock.now() - begunMs) / 10, SECOND_MS);
  }
}

export async function recordDeath(
  needs: WatchNeeds,
  record: InstanceRecord,
  signal: AbortSignal,
): Promise<void> {
  const cause = await causeOfEnd(needs.sandboxes, record);
  const detail = `the sandbox is gone: it ${cause ?? "was killed, or the host restarted"}`;
  await recordStop(needs, record, { detail }, signal);
}

async function recordStop(
  { engine, verbs }: Lifecycle,
  record: InstanceRecord,
  reason: MessageInitShape<typeof StopReasonSchema>,
  signal: AbortSignal,
): Promise<void> {
  const trigger: Trigger = ({ draft }) => {
    signal.throwIfAborted();
    draft.notes.trigger = "the workload's end";
    draft.notes.stopReason = create(StopReasonSchema, reason);
  };
  await engine.submit(verbs.stop, { instanceId: idOf(record) }, { trigger });
}
