import { setImmediate } from "node:timers/promises";
import type { Random } from "./random.js";

/** Lets one waiting call go on at a time, in an order that the seed decides. Some are put off for very long. */
export class Interleaving {
  readonly #waiting: { go(): void; weight: number }[] = [];

  constructor(private readonly random: Random) {}

  turn(): Promise<void> {
    return new Promise((go) =>
      this.#waiting.push({ go, weight: this.random.chance(0.05) ? 1 : 40 }),
    );
  }

  async run(actors: Promise<unknown>[]): Promise<void> {
    let isOver = false;
    const all = Promise.all(actors).finally(() => (isOver = true));
    all.catch(() => {});
    while (!isOver || this.#waiting.length > 0) {
      await setImmediate();
      if (this.#waiting.length === 0) continue;
      const next = this.random.weighted(this.#waiting.map((it) => [it.weight, it] as const));
      this.#waiting.splice(this.#waiting.indexOf(next), 1);
      next.go();
    }
    await all;
  }
}
