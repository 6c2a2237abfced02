import { setTimeout } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import type { TestNode } from "../test/support/node.js";
import { markdownTable, quantile } from "./samples.js";

export const WITH_MILESTONES = [
  "--import",
  fileURLToPath(new URL("milestones.mjs", import.meta.url)),
];

/** Where the time of some work goes, by the milestones that the node passes meanwhile. */
export class Timeline {
  readonly #spans: { from: bigint; to: bigint }[] = [];

  constructor(
    private readonly node: TestNode,
    private readonly lastPart: string,
  ) {}

  async follow<T>(work: () => Promise<T>): Promise<T> {
    const from = process.hrtime.bigint();
    const result = await work();
    this.#spans.push({ from, to: process.hrtime.bigint() });
    return result;
  }

  async table(title: string): Promise<string> {
    await setTimeout(2000);
    const passed = [...this.node.log.matchAll(/^MILESTONE (\d+) (.*)$/gm)].map(([, at, name]) => ({
      at: BigInt(at ?? 0),
      name: name ?? "",
    }));
    const parts = new Map<string, number[]>();
    for (const { from, to } of this.#spans) {
      let last = from;
      const within = passed.filter(({ at }) => at > from && at < to);
      for (const { at, name } of [...within, { at: to, name: this.lastPart }]) {
        parts.set(name, [...(parts.get(name) ?? []), Number(at - last) / 1e6]);
        last = at;
      }
    }
    const rows = [...parts].map(([name, times]) => [name, quantile(times, 0.5).toFixed(1)]);
    return markdownTable([title, "Median, ms"], rows);
  }
}
