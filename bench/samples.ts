/** Measurements by row and side, shown as a Markdown table. */
export class Samples {
  readonly #rows = new Map<string, Record<string, number[]>>();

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

  median(row: string, side: string): number {
    return quantile(this.#rows.get(row)?.[side] ?? [], 0.5);
  }

  table(ours: string, baseline: string): string {
    const show = (values: number[] = []) =>
      `${quantile(values, 0.5).toFixed(0)} (${quantile(values, 0.95).toFixed(0)})`;
    const rows = [...this.#rows].map(([row, sides]) => {
      const ratio = this.median(row, ours) / this.median(row, baseline);
      return [row, show(sides[ours]), show(sides[baseline]), ratio.toFixed(2)];
    });
    return markdownTable(["Measure", ours, baseline, "Ratio"], rows);
  }
}

export function markdownTable(head: string[], rows: string[][]): string {
  return [head, head.map(() => "---"), ...rows]
    .map((cells) => `| ${cells.join(" | ")} |`)
    .join("\n");
}

export function quantile(values: number[], q: number): number {
  return values.toSorted((a, b) => a - b)[Math.ceil(q * values.length) - 1] ?? Number.NaN;
}
