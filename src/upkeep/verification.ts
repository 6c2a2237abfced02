// Memory is verified before it runs. This does that reading early, so that a wake seldom has to.
import { BaristaError } from "../core/errors.js";
import { hasEnded } from "../core/states.js";
import { Wakeup } from "../core/wakeup.js";
import { ErrorReason, SnapshotOrigin } from "../gen/barista/node/v1alpha1/node_pb.js";
import { isIdle } from "../instances/compaction.js";
import type { Services } from "../instances/services.js";
import { hasMemory } from "../instances/snapshot-records.js";
import { type Context, degrade, TICK_MS } from "./repeat.js";

/**
 * Verifies the images that an earlier node left: pauses first, and the latest first, since those are
 * likeliest to wake. It reads one at a time, and rests for as long as it has read.
 */
export async function verifyStored({ services, signal }: Context): Promise<void> {
  const { journal, clock } = services;
  const images = journal.read
    .snapshots()
    .map(({ snapshot }) => snapshot)
    .filter(hasMemory)
    .reverse();
  const rank = ({ origin }: { origin: SnapshotOrigin }) => Number(origin !== SnapshotOrigin.PAUSE);
  let due = images.sort((a, b) => rank(a) - rank(b)).map(({ snapshotId }) => snapshotId);
  while (due.length > 0 && !signal.aborted) {
    const putOff: string[] = [];
    for (const id of due) {
      if (signal.aborted) return;
      const beganMs = clock.now();
      if (journal.read.findSnapshot(id) && !(await verify(services, id, signal))) putOff.push(id);
      await clock.sleep(Math.max(0, clock.now() - beganMs), signal).catch(() => {});
    }
    due = putOff;
    if (due.length > 0) await clock.sleep(TICK_MS, signal).catch(() => {});
  }
}

/** Takes the checksums that an operation has left for later, as soon as it has ended. */
export async function followWithChecksums({ services, signal }: Context): Promise<void> {
  const wakeup = new Wakeup();
  services.journal.on("operation", (operation) => hasEnded(operation) && wakeup.wake());
  while (!signal.aborted) {
    const ended = wakeup.wait();
    await takeOwedChecksums(services, signal);
    await ended;
  }
}

/** A node that is stopping does this last, so that the next one can verify what it paused. */
export async function takeOwedChecksums(services: Services, signal: AbortSignal): Promise<void> {
  for (const id of services.verifier.owed()) {
    if (!signal.aborted) await verify(services, id, signal);
  }
}

/** It reports a failure, and returns false only if the snapshot should be tried again. */
async function verify(services: Services, id: string, signal: AbortSignal): Promise<boolean> {
  const { verifier, journal, log } = services;
  try {
    return await verifier.verify(id, () => isIdle(services, id), signal);
  } catch (caught) {
    const { reason, message } = BaristaError.from(caught);
    const finding =
      reason === ErrorReason.SNAPSHOT_INVALIDATED
        ? `SNAPSHOT_INVALIDATED: ${message}`
        : `the memory of snapshot ${id} could not be verified, or given its checksum: ${message}`;
    const instanceId = journal.read.findSnapshot(id)?.snapshot.instanceId ?? "";
    await degrade(services, instanceId, finding).catch(() =>
      log.error({ finding }, "damage was not journaled"),
    );
    return true;
  }
}
