import type { Clock } from "../core/clock.js";
import { HOLDING_STATES } from "../core/states.js";
import { Turns } from "../core/turns.js";
import type { Journal } from "../journal/journal.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import type { Runtime } from "../runtimes/runtime.js";
import type { Sandboxes } from "./sandboxes.js";

const DAY_MS = 86_400_000;
const KEPT_DAYS = 400;

export const dayOf = (timeMs: number) => Math.floor(timeMs / DAY_MS);

/** What an instance has used since that was last stored. */
interface Tally {
  cpuSeconds: number;
  memoryMibSeconds: number;
  /** What its sandbox's counter stood at when it was last read. */
  cpuReading: number;
  /** Set while it runs. */
  memory?: { mib: number; sinceMs: number };
}

/**
 * Adds up each instance's processor time and memory across its sandboxes. It stores the sums only now and
 * then, so that no pause and no wake waits for them.
 */
export class Meter {
  readonly #tallies = new Map<string, Tally>();
  /** A reading that overtook another would look like a new sandbox's. */
  readonly #turns = new Turns();

  constructor(
    private readonly journal: Journal,
    private readonly sandboxes: Sandboxes,
    private readonly clock: Clock,
  ) {
    sandboxes.sample = (runtime, instanceId) => this.#sample(runtime, instanceId);
    journal.on("instance", (record) => this.#countMemory(record));
  }

  /** All that the instance has used, or nothing if its runtime cannot be read as its sandbox ends. */
  async cpuSecondsOf(runtime: Runtime, instanceId: string): Promise<number | undefined> {
    if (!runtime.cpuSeconds) return undefined;
    await this.#sample(runtime, instanceId);
    return this.#turns.take("", async () => {
      const unstored = this.#tallies.get(instanceId)?.cpuSeconds ?? 0;
      return this.journal.read.projects.cpuSecondsOf(instanceId) + unstored;
    });
  }

  /** Brings the journal up to date. */
  async store(): Promise<void> {
    for (const record of this.journal.read.instances(HOLDING_STATES)) {
      this.#countMemory(record);
      const runtime = this.sandboxes.runtimes.find(({ name }) => name === record.instance.runtime);
      if (runtime) await this.#sample(runtime, idOf(record));
    }
    await this.#turns.take("", () => this.#storeTallies());
  }

  async #storeTallies(): Promise<void> {
    const stored = new Map(Array.from(this.#tallies, ([id, tally]) => [id, { ...tally }]));
    if (stored.size === 0) return;
    await this.journal.commit((tx) => {
      for (const [instanceId, { cpuSeconds, memoryMibSeconds, cpuReading }] of stored) {
        const { project, spec } = tx.read.findInstance(instanceId)?.instance ?? {};
        if (!project || !spec) continue;
        const used = { instanceId, project, labels: spec.labels, cpuSeconds, memoryMibSeconds };
        tx.projects.addConsumption(dayOf(tx.nowMs), used, cpuReading);
      }
      tx.projects.forgetConsumption(dayOf(tx.nowMs) - KEPT_DAYS);
    });
    for (const [instanceId, { cpuSeconds, memoryMibSeconds, cpuReading }] of stored) {
      const tally = this.#tallyOf(instanceId);
      tally.cpuSeconds -= cpuSeconds;
      tally.memoryMibSeconds -= memoryMibSeconds;
      const isSettled = !tally.memory && !tally.memoryMibSeconds && tally.cpuReading === cpuReading;
      if (isSettled && !tally.cpuSeconds) this.#tallies.delete(instanceId);
    }
  }

  #sample(runtime: Runtime, instanceId: string): Promise<void> {
    if (!runtime.cpuSeconds) return Promise.resolve();
    return this.#turns.take(instanceId, async () => {
      const reading = await runtime.cpuSeconds?.(instanceId).catch(() => undefined);
      if (reading === undefined || reading === this.#lastReadingOf(instanceId)) return;
      const tally = this.#tallyOf(instanceId);
      // Each sandbox counts from 0.
      tally.cpuSeconds += reading > tally.cpuReading ? reading - tally.cpuReading : reading;
      tally.cpuReading = reading;
    });
  }

  #countMemory(record: InstanceRecord): void {
    const { state, resources } = record.instance;
    const runs = HOLDING_STATES.includes(state);
    if (!runs && !this.#tallies.has(idOf(record))) return;
    const tally = this.#tallyOf(idOf(record));
    const nowMs = this.clock.now();
    const { mib = 0, sinceMs = nowMs } = tally.memory ?? {};
    tally.memoryMibSeconds += (mib * Math.max(0, nowMs - sinceMs)) / 1000;
    tally.memory = runs ? { mib: Number(resources.memMib), sinceMs: nowMs } : undefined;
  }

  #lastReadingOf(instanceId: string): number {
    return (
      this.#tallies.get(instanceId)?.cpuReading ??
      this.journal.read.projects.cpuReadingOf(instanceId)
    );
  }

  #tallyOf(instanceId: string): Tally {
    const tally = this.#tallies.get(instanceId) ?? {
      cpuSeconds: 0,
      memoryMibSeconds: 0,
      cpuReading: this.#lastReadingOf(instanceId),
    };
    this.#tallies.set(instanceId, tally);
    return tally;
  }
}
