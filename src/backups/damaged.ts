import { BaristaError } from "../core/errors.js";
import type { Backup } from "../gen/barista/journal/v1/bucket_pb.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import { deletesSnapshot, type Manifest } from "../journal/records.js";

/** An operation has come in the way, and its end is the time to try again. */
export const BUSY = new Error("The instance is busy.");

/** The snapshots that uploads have found damaged since the node started. */
export class DamagedSnapshots {
  readonly #ids = new Set<string>();

  constructor(private readonly journal: Journal) {}

  has(snapshotId: string): boolean {
    return this.#ids.has(snapshotId);
  }

  /** Sends the snapshot. A damaged one is reported once and left out, so that it holds up nothing else. */
  async unlessDamaged(
    { snapshot }: Manifest,
    reportedOn: string,
    send: () => Promise<Backup>,
  ): Promise<Backup | undefined> {
    const { journal } = this;
    const { snapshotId } = snapshot;
    if (this.#ids.has(snapshotId)) return undefined;
    try {
      return await send();
    } catch (caught) {
      const { reason, message } = BaristaError.from(caught);
      if (reason !== ErrorReason.SNAPSHOT_INVALIDATED) throw caught;
      // The files of one that is being deleted look damaged too.
      if (!journal.read.findSnapshot(snapshotId)) return undefined;
      const open = journal.read.openOperationOn(snapshot.instanceId);
      if (open && deletesSnapshot(open, snapshot)) throw BUSY;
      await journal.degrade(reportedOn, `a snapshot is left out of the bucket: ${message}`);
      this.#ids.add(snapshotId);
      return undefined;
    }
  }
}
