import type { BackupStatus } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord, OperationRecord } from "../journal/records.js";

/** What a bucket and a fleet add to the life of an instance. A node that has neither leaves it as it is. */
export class Custody {
  /** Empty unless the node is in a fleet. */
  nodeId = "";
  /** Throws unless the operation may make or run its instance on this node. */
  confirm = async (_: OperationRecord): Promise<void> => {};
  /** Brings the instance's disk and its paused memory onto the node's disk, unless they are there. */
  fetchInstance = async (_id: string, _: AbortSignal): Promise<void> => {};
  /** Likewise for any other snapshot. */
  fetchSnapshot = async (_id: string, _: AbortSignal): Promise<void> => {};
  /** Removes from the bucket what nothing needs. */
  collect = async (_: AbortSignal): Promise<void> => {};
  backupOf = (_: InstanceRecord): BackupStatus | undefined => undefined;

  async begin(record: OperationRecord, signal: AbortSignal): Promise<void> {
    const { operation, notes, isComposite } = record;
    await this.confirm(record);
    const snapshotId = notes.sourceSnapshotId || notes.rollbackSnapshotId;
    const keepsState = operation.steps.some(({ name }) => name === "keep-paused-state");
    if (REMOVALS.includes(operation.kind) && !keepsState) return;
    if (snapshotId) await this.fetchSnapshot(snapshotId, signal);
    if (operation.instanceId && !isComposite)
      await this.fetchInstance(operation.instanceId, signal);
  }
}

/** The operations that only take files off the node, and so need none from the bucket. */
const REMOVALS = ["destroy", "delete_snapshot", "offload", "hand_over", "relinquish"];
