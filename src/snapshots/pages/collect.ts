// Removes the pages that no recipe needs. Each change is one unlink or one rename, and no recipe is
// touched, so a crash at any point leaves every snapshot whole.
import { existsSync, readdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { messageOf } from "../../core/errors.js";
import { readRecipe } from "./expand.js";
import { Damage } from "./framing.js";
import type { Job } from "./job.js";
import {
  BLOCK_PAGES,
  type Entry,
  isPackName,
  PACK_PAGES,
  PAGE_BYTES,
  Pack,
  writePack,
} from "./pack.js";
import { PageIndex } from "./page-index.js";

/** For each pack that is needed, a 1 for each slot that is. */
export type NeededSlots = Map<string, Uint8Array>;

/** It throws unless every recipe can be read. */
export function mark(job: Job, recipePaths: string[]): NeededSlots {
  const needs: NeededSlots = new Map();
  for (const path of recipePaths) {
    try {
      for (const { pack, slots, lengths } of readRecipe(job, path).parts) {
        const needed = needs.get(pack) ?? new Uint8Array(PACK_PAGES);
        needs.set(pack, needed);
        for (const [run, slot] of slots.entries()) needed.fill(1, slot, slot + (lengths[run] ?? 0));
      }
    } catch (error) {
      throw new Error(
        `No page is removed while ${path} cannot be read (${messageOf(error)}). Put it back, or delete its snapshot.`,
      );
    }
  }
  return needs;
}

/**
 * Removes the packs that are not needed, and rewrites those in which the share of unneeded pages is
 * above `toleratedShare`. It returns what is wrong with those beyond repair, which stay as they are.
 */
export function sweep(job: Job, needs: NeededSlots, toleratedShare: number): string[] {
  if (!existsSync(job.dir)) return [];
  return PageIndex.with(job, (index) => {
    const names = readdirSync(job.dir);
    // What needs no room comes first.
    for (const name of names.filter((it) => it.endsWith(".draft"))) rmSync(join(job.dir, name));
    for (const name of names.filter((it) => isPackName(it) && !needs.has(it))) {
      job.throttle();
      const forget = (pack: Pack) => index.forget(name, pack.entries());
      damageIn(job, index, name, forget);
      index.drop(name);
      rmSync(join(job.dir, name));
    }
    return [...needs].flatMap(([name, needed]) => {
      job.throttle();
      const thin = (pack: Pack) => {
        const entries = pack.entries();
        const unneeded = entries.filter(({ slot }) => !needed[slot]);
        if (unneeded.length <= toleratedShare * entries.length) return;
        const kept = entries.filter(({ slot }) => needed[slot]);
        const content = contentOf(pack, kept);
        index.forget(name, unneeded);
        writePack(job.dir, name, kept, content);
      };
      return damageIn(job, index, name, thin) ?? [];
    });
  });
}

/** Works on a pack, and says what is wrong with it if it turns out to be damaged. */
function damageIn(job: Job, index: PageIndex, name: string, work: (pack: Pack) => void) {
  try {
    Pack.with(job, name, work);
    return undefined;
  } catch (error) {
    if (!(error instanceof Damage)) throw error;
    index.distrust(name);
    return error.message;
  }
}

function contentOf(pack: Pack, entries: Entry[]): Buffer {
  const content = Buffer.allocUnsafe(entries.length * PAGE_BYTES);
  let current: { block: number; pages: Buffer } | undefined;
  for (const [n, { slot }] of entries.entries()) {
    const position = pack.positionOf(slot, 1);
    const block = Math.floor(position / BLOCK_PAGES);
    if (current?.block !== block) current = { block, pages: pack.readBlock(block) };
    const from = (position % BLOCK_PAGES) * PAGE_BYTES;
    current.pages.copy(content, n * PAGE_BYTES, from, from + PAGE_BYTES);
  }
  return content;
}
