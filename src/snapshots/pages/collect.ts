// Removes the pages that no recipe needs. A pack's new file is durable before its old one goes, and no
// recipe is touched, so a crash at any point leaves every snapshot whole.
import { existsSync } from "node:fs";
import { messageOf } from "../../core/errors.js";
import { readRecipe } from "./expand.js";
import { Damage } from "./framing.js";
import type { Job } from "./job.js";
import { BLOCK_PAGES, type Entry, PACK_PAGES, PAGE_BYTES, Pack, writePack } from "./pack.js";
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
    // What needs no room comes first.
    job.packs.removeDrafts();
    for (const id of job.packs.ids().filter((it) => !needs.has(it))) {
      job.throttle();
      if (job.packs.namesOf(id).length > 1) index.distrust(id);
      else damageIn(job, index, id, (pack) => index.forget(id, pack.entries()));
      index.drop(id);
      job.packs.remove(id);
    }
    return [...needs].flatMap(([id, needed]) => {
      job.throttle();
      const shrink = (pack: Pack) => {
        // Only a file that has all the needed pages may take the place of the pack's others.
        for (const [slot, isNeeded] of needed.entries()) if (isNeeded) pack.positionOf(slot, 1);
        const entries = pack.entries();
        const unneeded = entries.filter(({ slot }) => !needed[slot]);
        if (unneeded.length > toleratedShare * entries.length) {
          const kept = entries.filter(({ slot }) => needed[slot]);
          const content = contentOf(pack, kept);
          index.forget(id, unneeded);
          writePack(job, id, kept, content);
        } else if (job.packs.namesOf(id).length > 1) {
          pack.verify();
          job.packs.keepOnly(id, pack.name);
        }
      };
      return damageIn(job, index, id, shrink) ?? [];
    });
  });
}

/** Works on a pack, and says what is wrong with it if it turns out to be damaged. */
function damageIn(job: Job, index: PageIndex, id: string, work: (pack: Pack) => void) {
  try {
    Pack.with(job, id, work);
    return undefined;
  } catch (error) {
    if (!(error instanceof Damage)) throw error;
    index.distrust(id);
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
