import type { KeyValues, Pair } from "../../src/fleet/etcd.js";

/** Stands for etcd where a test decides when calls arrive and which are lost. */
export function etcdInMemory(): KeyValues {
  const pairs = new Map<string, Pair>();
  let revision = 0n;
  return {
    get: async (keys) => keys.map((key) => pairs.get(key)),
    range: async (prefix, limit, after = "") =>
      [...pairs.keys()]
        .filter((key) => key.startsWith(prefix) && key > after)
        .sort()
        .slice(0, limit)
        .map((key) => pairs.get(key)),
    async commit(conditions, changes) {
      if (conditions.some(([key, it]) => (pairs.get(key)?.revision ?? 0n) !== it)) return undefined;
      revision++;
      for (const [key, value] of changes)
        value ? pairs.set(key, { key, value, revision }) : pairs.delete(key);
      return revision;
    },
  };
}
