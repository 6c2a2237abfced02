import { join } from "node:path";
import { hasErrno } from "../core/errors.js";
import { remove } from "../host/files.js";
import type { Room } from "../host/room.js";
import { type Chain, chainText, readChain } from "./chain.js";
import { MAX_LAYERS, replaceLayers, settle, straysIn } from "./chain-changes.js";
import { withLock } from "./folder-lock.js";
import { OpenChain } from "./merge.js";
import { type Extent, planMerge } from "./merge-plan.js";

/** It is written without the lock, so it has a name that the chain's changes leave alone. */
const MERGE_DRAFT = "disk.merging";

export interface Tidying {
  extent: Extent;
  room: Pick<Room, "claim">;
  signal: AbortSignal;
}

/**
 * Shortens an instance's chain, and drops what its guest can no longer see. The instance may do
 * anything meanwhile, but its folder must stay, and have no other tidying.
 */
export async function tidy(folder: string, socketPath: string, tidying: Tidying): Promise<void> {
  const { extent, room, signal } = tidying;
  const draft = join(folder, MERGE_DRAFT);

  async function mergeNext(chain: Chain, opened: OpenChain): Promise<boolean> {
    const range = planMerge(await opened.measure(), extent);
    if (!range) return false;
    await room.claim(
      "a merge of the disk's layers",
      () => opened.mergedBytes(range),
      () => opened.merge(range, draft),
    );
    await withLock(folder, socketPath, () => replaceLayers(folder, chain, range, draft));
    return true;
  }

  for (let round = 0; round < MAX_LAYERS; round++) {
    const chain = readChain(folder);
    if (!chain) return;
    if ((await straysIn(folder, chain)).length > 0) {
      await withLock(folder, socketPath, () => settle(folder));
    }
    if (chain.sealed.length === 0) return;
    try {
      await remove(draft);
      if (!(await OpenChain.with(folder, chain, signal, (it) => mergeNext(chain, it)))) return;
    } catch (error) {
      // A rollback may have taken the layers away before they were opened.
      const hasChanged = chainText(readChain(folder) ?? chain) !== chainText(chain);
      if (!(hasErrno(error, "ENOENT") && hasChanged)) throw error;
    } finally {
      await remove(draft);
    }
  }
}
