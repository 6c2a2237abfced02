// Which layers are worth writing anew. Snapshots keep the old ones, so a merge can cost space too.

/** A longer chain is merged. */
export const SHORT_CHAIN = 16;
/** Less than this is not worth a new layer. */
export const MIN_HIDDEN_BYTES = 4 << 20;
/** Layers below this size are all equally cheap to copy. */
const SMALL_BYTES = 256 << 10;
/** What part of a layer that nothing else shares may be hidden, in the background and after a `gc`. */
const TOLERATED_SHARE = { most: 1 / 4, all: 1 / 32 };

export type Extent = keyof typeof TOLERATED_SHARE;

export interface LayerUse {
  bytes: number;
  /** How much of it the guest has overwritten or deleted since. */
  hiddenBytes: number;
  isShared: boolean;
}

/** The next sealed layers to merge into one: the first, and the one after the last. */
export function planMerge(layers: LayerUse[], extent: Extent): [number, number] | undefined {
  if (layers.length > SHORT_CHAIN) return mostEven(layers);
  const wasteful = layers.findIndex(({ bytes, hiddenBytes, isShared }) => {
    // A shared layer stays until its last snapshot goes. Its copy takes no more than the guest has changed.
    const share = isShared ? 1 / 2 : TOLERATED_SHARE[extent];
    return hiddenBytes >= Math.max(MIN_HIDDEN_BYTES, share * bytes);
  });
  return wasteful < 0 ? undefined : [wasteful, wasteful + 1];
}

/**
 * The neighbours whose sum is the most times their largest. Each byte that is copied then lands in a
 * much larger layer, so it is copied only a few times, and a large layer is left alone.
 */
function mostEven(layers: LayerUse[]): [number, number] {
  const sizes = layers.map(({ bytes, hiddenBytes }) => Math.max(bytes - hiddenBytes, SMALL_BYTES));
  let best = { growth: 0, first: 0, end: 0 };
  for (const [first, firstSize] of sizes.entries()) {
    let [sum, largest, end] = [firstSize, firstSize, first + 1];
    for (const size of sizes.slice(end)) {
      [sum, largest, end] = [sum + size, Math.max(largest, size), end + 1];
      if (sum / largest > best.growth) best = { growth: sum / largest, first, end };
    }
  }
  return [best.first, best.end];
}
