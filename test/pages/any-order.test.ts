import { existsSync } from "node:fs";
import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import fc from "fast-check";
import { expect, test } from "vitest";
import { IS_FULL } from "../support/extent.js";
import { contentOf, NEVER, PAGE, TestStore } from "./store.js";

/** Runs of pages from a small stock, so that files share pages, in other places and orders. */
const run = fc.tuple(fc.nat(300), fc.integer({ min: 1, max: 70 }), fc.constantFrom(0, 1, 1, -1));
const file = fc
  .tuple(fc.array(run, { minLength: 3, maxLength: 8 }), fc.constantFrom(0, 0, 1, PAGE - 1))
  .map(([runs, cut]) => {
    const pages = runs.flatMap(([first, length, step]) =>
      Array.from({ length }, (_, n) => (first % 10 === 0 ? 0 : Math.abs(first + step * n))),
    );
    return { pages: [...pages, ...Array(Math.max(0, 65 - pages.length)).fill(0)], cut };
  });

const KINDS = [
  ...["add", "add", "add", "compact", "compact", "compact", "delete", "delete", "copy", "expand"],
  ...["collect all", "collect most", "cut compaction", "cut collection", "power cut", "lose index"],
];
const action = fc.record({
  kind: fc.constantFrom(...KINDS),
  file,
  pick: fc.nat(),
  cutAfter: fc.nat(8),
});

test("every snapshot comes back byte for byte, after any order of adds and deletes", async () => {
  const property = fc.asyncProperty(
    fc.array(action, { minLength: 10, maxLength: 30 }),
    async (all) => {
      const store = await TestStore.make();
      const kept = new Map<string, Buffer>();
      const expectWhole = async () => {
        for (const [id, content] of kept) {
          expect((await store.read(id)).map((it) => it.equals(content))).toEqual([true, true]);
        }
      };
      try {
        for (const step of all) await act(store, kept, step);
        await expectWhole();

        // Nothing is kept that no snapshot needs.
        for (const id of kept.keys()) await store.compact(id);
        expect(await store.collect()).toEqual([]);
        await expectWhole();
        expect(await store.pageCount()).toBe(distinctPages([...kept.values()]));
        for (const id of kept.keys()) await store.snapshots.remove(id);
        await store.collect();
        expect(await store.packs()).toEqual([]);
      } finally {
        await store.close();
      }
    },
  );
  await fc.assert(property, { seed: Number(process.env.SEED ?? 1), numRuns: IS_FULL ? 300 : 15 });
}, 0);

async function act(store: TestStore, kept: Map<string, Buffer>, { kind, file, pick, cutAfter }) {
  const id = [...kept.keys()][pick % kept.size];
  const cutShort = async (work: () => Promise<unknown>) => {
    let left = cutAfter;
    store.onThrottle = () => {
      if (left-- === 0) throw new Error("cut");
    };
    await work().catch((error) => expect(error.message).toBe("cut"));
    store.onThrottle = () => {};
  };
  if (kind === "add" || !id) {
    const whole = contentOf(file.pages);
    const content = whole.subarray(0, whole.length - file.cut);
    return void kept.set(await store.add(content), content);
  }
  const actions = {
    compact: async () => expect(await store.compact(id)).toBe(true),
    delete: () => store.snapshots.remove(id).then(() => kept.delete(id)),
    copy: async () => kept.set(await store.copy(id), kept.get(id)),
    expand: () => store.snapshots.expand(id, NEVER),
    "collect all": async () => expect(await store.collect("all")).toEqual([]),
    "collect most": async () => expect(await store.collect("most")).toEqual([]),
    "cut compaction": () => cutShort(() => store.compact(id)),
    "cut collection": () => cutShort(() => store.collect()),
    // What was expanded has never been synced.
    async "power cut"() {
      for (const path of [...kept.keys()].map((each) => store.file(each, "memory"))) {
        if (!existsSync(`${path}.recipe`) || !existsSync(path)) continue;
        await rm(path);
        await writeFile(path, "torn");
      }
      store.restart();
    },
    async "lose index"() {
      const index = join(store.pagesDir, "index-1.db");
      if (existsSync(index)) await (pick % 2 ? rm(index) : writeFile(index, "torn".repeat(2000)));
    },
  };
  await actions[kind]();
}

function distinctPages(contents: Buffer[]) {
  const pages = new Set<string>();
  for (const content of contents) {
    for (let at = 0; at < content.length; at += PAGE) {
      pages.add(content.toString("latin1", at, at + PAGE).padEnd(PAGE, "\0"));
    }
  }
  pages.delete("\0".repeat(PAGE));
  return pages.size;
}
