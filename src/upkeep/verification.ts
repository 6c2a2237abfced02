// Memory is verified before it runs. This does that reading early, so that a wake seldom has to.

import type { Logger } from "pino";
import type { Background } from "../core/background.js";
import { SECOND_MS } from "../core/background.js";
import { BaristaError } from "../core/errors.js";
import { hasEnded } from "../core/states.js";
import { Wakeup } from "../core/wakeup.js";
import { ErrorReason, SnapshotOrigin } from "../gen/barista/node/v1alpha1/node_pb.js";
import { isIdle } from "../instances/compaction.js";
import { hasMemory } from "../instances/snapshot-catalog.js";
import type { Journal } from "../journal/journal.js";
import { isOffloaded } from "../journal/records.js";
import type { Verifier } from "../snapshots/verifier.js";

interface Needs {
  journal: Journal;
  verifier: Pick<Verifier, keyof Verifier>;
  log: Logger;
}

/**
 * Verifies the images that an earlier node left: pauses first, and the latest first, since those are
 * likeliest to wake. It reads one at a time, and rests for as long as it has read.
 */
export async function verifyStored(needs: Needs, background: Background): Promise<void> {
  const { journal } = needs;
  const { clock, signal } = background;
  const [pauses, others]: [string[], string[]] = [[], []];
  for (const manifest of journal.read.scanManifests()) {
    const { snapshotId, origin } = manifest.snapshot;
    if (hasMemory(manifest)) (origin === SnapshotOrigin.PAUSE ? pauses : others).push(snapshotId);
  }
  let due = [...others, ...pauses].reverse();
  while (due.length > 0 && !signal.aborted) {
    const putOff: string[] = [];
    for (const id of due) {
      if (signal.aborted) return;
      const beganMs = clock.now();
      const manifest = journal.read.findSnapshot(id);
      if (manifest && !isOffloaded(manifest) && !(await verify(needs, id, signal))) putOff.push(id);
      await background.sleep(Math.max(0, clock.now() - beganMs));
    }
    due = putOff;
    if (due.length > 0) await background.sleep(SECOND_MS);
  }
}

/** Takes the checksums that an operation has left for later, as soon as it has ended. */
export async function followWithChecksums(needs: Needs, signal: AbortSignal): Promise<void> {
  const wakeup = new Wakeup();
  needs.journal.on("operation", (operation) => hasEnded(operation) && wakeup.wake());
  while (!signal.aborted) {
    const ended = wakeup.wait();
    await takeOwedChecksums(needs, signal);
    await ended;
  }
}

/** A node that is stopping does this last, so that the next one can verify what it paused. */
export async function takeOwedChecksums(needs: Needs, signal: AbortSignal): Promise<void> {
  for (const id of needs.verifier.owed()) {
    if (!signal.aborted) await verify(needs, id, signal);
  }
}

/** It reports a failure, and returns false only if the snapshot should be tried again. */
async function verify(needs: Needs, id: string, signal: AbortSignal): Promise<boolean> {
  const { verifier, journal, log } = needs;
  try {
    return await verifier.verify(id, () => isIdle(journal.read, id), signal);
  } catch (caught) {
    const { reason, message } = BaristaError.from(caught);
    const finding =
      reason === ErrorReason.SNAPSHOT_INVALIDATED
        ? `SNAPSHOT_INVALIDATED: ${message}`
        : `the memory of snapshot ${id} could not be verified, or given its checksum: ${message}`;
    const instanceId = journal.read.findSnapshot(id)?.snapshot.instanceId ?? "";
    await journal
      .degrade(instanceId, finding)
      .catch(() => log.error({ finding }, "damage was not journaled"));
    return true;
  }
}
