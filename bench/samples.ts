/** What a row may come to: so many times its baseline, so much more than it, or so much in all. */
export type Target = { times: number } | { more: number } | { most: number };

export const OURS = "Barista";
export const BASELINE = "Baseline";

/** Measurements by row and side, shown as a Markdown table. */
export class Samples {
  readonly #rows = new Map<string, Record<string, number[]>>();
  readonly #targets = new Map<string, Target>();

  add(row: string, side: string, value: number): void {
    const sides = this.#rows.get(row) ?? {};
    this.#rows.set(row, { ...sides, [side]: [...(sides[side] ?? []), value] });
  }

  async time<T>(row: string, side: string, work: () => Promise<T>): Promise<T> {
    const started = performance.now();
    const result = await work();
    this.add(row, side, performance.now() - started);
    return result;
  }

  /** Sets a row's target, and returns its name. */
  aim(row: string, target: Target | undefined): string {
    if (target) this.#targets.set(row, target);
    return row;
  }

  median(row: string, side: string): number {
    return quantile(this.#rows.get(row)?.[side] ?? [], 0.5);
  }

  table(ours = OURS, baseline = BASELINE): string {
    const rows = [...this.#rows].map(([row, sides]) => {
      const [our, their] = [this.median(row, ours), this.median(row, baseline)];
      const ratio = Number.isNaN(our / their) ? "" : (our / their).toFixed(2);
      const target = this.#targets.get(row);
      const verdict = this.#targets.size > 0 ? [target ? verdictOf(target, our, their) : ""] : [];
      return [row, show(sides[ours]), show(sides[baseline]), ratio, ...verdict];
    });
    const head = ["Measure", ours, baseline, "Ratio", "Target"];
    return markdownTable(head.slice(0, rows[0]?.length), rows);
  }
}

function verdictOf(target: Target, ours: number, baseline: number): string {
  const [text, most] =
    "times" in target
      ? [`${target.times} times`, target.times * baseline]
      : "more" in target
        ? [`${target.more} more`, target.more + baseline]
        : [`${target.most}`, target.most];
  return `${text}: ${ours <= most ? "met" : "**missed**"}`;
}

function show(values: number[] = []): string {
  const [median, p95] = [0.5, 0.95].map((q) => {
    const value = quantile(values, q);
    return value.toFixed(value < 20 ? 1 : 0);
  });
  return values.length > 1 ? `${median} (${p95})` : values.length === 1 ? `${median}` : "";
}

export function markdownTable(head: string[], rows: string[][]): string {
  return [head, head.map(() => "---"), ...rows]
    .map((cells) => `| ${cells.join(" | ")} |`)
    .join("\n");
}

export function quantile(values: number[], q: number): number {
  return values.toSorted((a, b) => a - b)[Math.ceil(q * values.length) - 1] ?? Number.NaN;
}
