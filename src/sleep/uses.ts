import { EventEmitter } from "node:events";
import type { Clock } from "../core/clock.js";
import { HOLDING_STATES, isUp, isWaking } from "../core/states.js";
import type { InstanceRecord } from "../journal/records.js";
import { idOf } from "../journal/records.js";

/** How long getting ready counts as use. A client waits as long for an instance to be ready. */
const STARTUP_MS = 300_000;

/** How an instance is being used. */
export interface UseSummary {
  /** How many commands, file calls and requests are open. */
  holds: number;
  lastUseMs: number;
  /** Until when it may go on getting ready. It is 0 once it has been ready. */
  startupEndMs?: number;
  /** The workload has said that it is idle, and has had nothing new to do since. */
  isDeclaredIdle: boolean;
}

interface Entry extends UseSummary {
  /** When the workload last got something new to do. */
  lastWorkMs: number;
  hasSandbox: boolean;
}

/**
 * The registry of who uses which instance. It is kept in memory, since a write for every command would
 * be slow, so an instance that a new node finds running gets a whole TTL. It emits `idle` when an idle
 * declaration may have come due. Every other change can only put sleep off.
 */
export class Uses extends EventEmitter<{ idle: [instanceId: string] }> {
  readonly #entries = new Map<string, Entry>();
  readonly #sinceMs: number;

  constructor(private readonly clock: Clock) {
    super();
    this.#sinceMs = clock.now();
  }

  of(instanceId: string): UseSummary {
    return this.#entries.get(instanceId) ?? this.#newEntry();
  }

  /** Restarts the TTL. */
  touch(instanceId: string): void {
    const entry = this.#entries.get(instanceId);
    if (entry) entry.lastUseMs = this.clock.now();
  }

  /** Counts the instance as in use until the signal aborts. */
  hold(instanceId: string, until: AbortSignal): void {
    if (until.aborted) return;
    const entry = this.#entry(instanceId);
    entry.holds++;
    this.noteWork(instanceId);
    until.addEventListener("abort", () => {
      entry.holds--;
      entry.lastUseMs = this.clock.now();
      if (entry.isDeclaredIdle) this.emit("idle", instanceId);
      this.#dropIfUnused(instanceId, entry);
    });
  }

  /** Takes back every idle declaration that was made before now. */
  noteWork(instanceId: string): void {
    const entry = this.#entries.get(instanceId);
    if (entry) Object.assign(entry, { lastWorkMs: this.clock.now(), isDeclaredIdle: false });
  }

  /** Says whether the declaration counts. One from before this node began may have missed some work. */
  declareIdle(instanceId: string, atMs: number): boolean {
    const entry = this.#entries.get(instanceId);
    if (!entry || atMs < entry.lastWorkMs) return false;
    entry.isDeclaredIdle = true;
    this.emit("idle", instanceId);
    return true;
  }

  /** Takes in an instance's state. The TTL begins when it runs, and again when it is first ready. */
  observe(record: InstanceRecord): void {
    const { state, ready } = record.instance;
    const entry = this.#entry(idOf(record));
    entry.hasSandbox = HOLDING_STATES.includes(state);
    // Restored memory may hold an idle declaration from before its pause.
    if (isWaking(state)) this.noteWork(idOf(record));
    if (isUp(state)) {
      const nowMs = this.clock.now();
      if (entry.startupEndMs === undefined || (ready && entry.startupEndMs))
        entry.lastUseMs = nowMs;
      entry.startupEndMs = ready ? 0 : (entry.startupEndMs ?? nowMs + STARTUP_MS);
    } else {
      Object.assign(entry, { startupEndMs: undefined, isDeclaredIdle: false });
      this.#dropIfUnused(idOf(record), entry);
    }
  }

  #entry(instanceId: string): Entry {
    const entry = this.#entries.get(instanceId) ?? this.#newEntry();
    this.#entries.set(instanceId, entry);
    return entry;
  }

  #newEntry(): Entry {
    const lastUseMs = this.clock.now();
    return {
      holds: 0,
      lastUseMs,
      lastWorkMs: this.#sinceMs,
      isDeclaredIdle: false,
      hasSandbox: false,
    };
  }

  #dropIfUnused(instanceId: string, { holds, hasSandbox }: Entry): void {
    if (holds === 0 && !hasSandbox) this.#entries.delete(instanceId);
  }
}
