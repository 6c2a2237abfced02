import { expect, test } from "vitest";
import { type LayerUse, planMerge, SHORT_CHAIN } from "./merge-plan.js";

const MIB = 1 << 20;
const layer = (mib: number, hiddenMib = 0, isShared = true): LayerUse => ({
  bytes: mib * MIB,
  hiddenBytes: hiddenMib * MIB,
  isShared,
});

test.each([
  ["equal", () => 1],
  ["very uneven", (n: number) => (n % 97 === 0 ? 300 : n % 7 === 0 ? 10 : 0.3)],
])(
  "5,000 checkpoints of %s size keep the chain short, and copy each byte a few times",
  (_, mibOf) => {
    const base = layer(50_000);
    const layers = [base];
    let [writtenMib, copiedMib] = [0, 0];
    for (let n = 0; n < 5000; n++) {
      layers.push(layer(mibOf(n)));
      writtenMib += mibOf(n);
      const [first, end] = planMerge(layers, "most") ?? [0, 0];
      const mib = layers.slice(first, end).reduce((sum, { bytes }) => sum + bytes / MIB, 0);
      if (end > first) layers.splice(first, end - first, layer(mib));
      copiedMib += mib;
      expect(layers.length).toBeLessThanOrEqual(SHORT_CHAIN);
    }
    expect(layers[0]).toBe(base);
    expect(copiedMib / writtenMib).toBeLessThan(6);
  },
);

test("a layer is written anew for the sake of its hidden part, and sooner if nothing shares it", () => {
  const isRewritten = (use: LayerUse, extent: "most" | "all") =>
    planMerge([layer(10), use], extent)?.join() === "1,2";
  expect(isRewritten(layer(1000, 400), "all")).toBe(false);
  expect(isRewritten(layer(1000, 600), "most")).toBe(true);
  expect(isRewritten(layer(1000, 300, false), "most")).toBe(true);
  expect(isRewritten(layer(1000, 100, false), "most")).toBe(false);
  expect(isRewritten(layer(1000, 100, false), "all")).toBe(true);
  expect(isRewritten(layer(2, 2, false), "all")).toBe(false);
});
