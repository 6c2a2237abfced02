import type { Paths } from "../local/paths.js";
import type { Launcher, LauncherKind } from "./launcher.js";

/** There is one spare of each of the kinds that were wanted last. A spare takes about 10 MiB. */
export const MOST_SPARES = 4;
/** By then the start that took the last spare is usually over, and does not share the processor. */
const SPARE_DELAY_MS = 300;

/** What spares need of the host. */
export interface LauncherHost {
  paths: Pick<Paths, "assign" | "newLauncherName" | "launcherNames" | "assignedNames">;
  start(name: string, kind: LauncherKind): Promise<Launcher>;
  /** Ends the launcher's processes, and removes its place. */
  remove(name: string): Promise<void>;
}

/** The launchers that wait for an instance. They belong to the node's process, and end with it. */
export class SpareLaunchers {
  /** By kind, the longest unwanted first. */
  readonly #spares = new Map<string, Launcher>();
  readonly #timers = new Map<string, NodeJS.Timeout>();
  /** The names of the launchers that this process has started, and has neither given away nor removed. */
  readonly #own = new Set<string>();
  readonly #pending = new Set<Promise<unknown>>();
  #isClosed = false;

  constructor(private readonly host: LauncherHost) {}

  /** Makes a launcher the instance's, which must have none. If no spare fits, it starts one. */
  async take(kind: LauncherKind, instanceId: string): Promise<Launcher> {
    const key = JSON.stringify(kind);
    const spare = this.#spares.get(key);
    this.#spares.delete(key);
    const launcher = spare ?? (await this.#start(kind));
    try {
      this.host.paths.assign(launcher.name, instanceId);
    } catch (error) {
      await this.#discard(launcher);
      throw error;
    }
    this.#own.delete(launcher.name);
    return launcher;
  }

  /** Has a spare of this kind started soon. A node at which nothing starts or pauses thus has none. */
  want(kind: LauncherKind): void {
    const key = JSON.stringify(kind);
    if (this.#isClosed || this.#timers.has(key)) return;
    const add = () => this.#track(this.#add(key, kind).finally(() => this.#timers.delete(key)));
    this.#timers.set(key, setTimeout(add, SPARE_DELAY_MS).unref());
  }

  /** Removes the launchers that belong to nobody, as when a node and its spares were killed together. */
  async tidy(): Promise<void> {
    // In this order, a launcher that changes hands meanwhile is seen with one owner or the other.
    const others = (await this.host.paths.launcherNames()).filter((name) => !this.#own.has(name));
    if (others.length === 0) return;
    const assigned = await this.host.paths.assignedNames();
    for (const name of others) if (!assigned.has(name)) await this.#remove(name);
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    for (const timer of this.#timers.values()) clearTimeout(timer);
    await Promise.all(this.#pending);
    for (const key of this.#spares.keys()) this.#drop(key);
    await Promise.all(this.#pending);
  }

  async #add(key: string, kind: LauncherKind): Promise<void> {
    let spare = this.#spares.get(key);
    this.#spares.delete(key);
    if (!spare) {
      spare = await this.#start(kind);
      void spare.ended.then(() => this.#spares.get(key) === spare && this.#drop(key));
    }
    this.#spares.set(key, spare);
    for (const unwanted of [...this.#spares.keys()].slice(0, -MOST_SPARES)) this.#drop(unwanted);
  }

  async #start(kind: LauncherKind): Promise<Launcher> {
    const name = this.host.paths.newLauncherName();
    this.#own.add(name);
    try {
      return await this.host.start(name, kind);
    } catch (error) {
      await this.#remove(name);
      throw error;
    }
  }

  #drop(key: string): void {
    const spare = this.#spares.get(key);
    this.#spares.delete(key);
    if (spare) this.#track(this.#discard(spare));
  }

  #discard(launcher: Launcher): Promise<void> {
    // One that is not yet in its cgroup cannot be killed, and ends at this.
    launcher.close();
    return this.#remove(launcher.name);
  }

  async #remove(name: string): Promise<void> {
    await this.host.remove(name).finally(() => this.#own.delete(name));
  }

  /** A start that finds no spare reports why one cannot be made, and `tidy` removes what is left over. */
  #track(work: Promise<unknown>): void {
    const ended = work.catch(() => {}).finally(() => this.#pending.delete(ended));
    this.#pending.add(ended);
  }
}
