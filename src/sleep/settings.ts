import { wrongState } from "../core/states.js";
import type {
  SetWakeRequest,
  UpdateInstanceRequest,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { ErrorReason, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { checkFuture, updatedPolicy } from "../instances/admission/policy.js";
import type { Journal } from "../journal/journal.js";
import type { InstanceRecord } from "../journal/records.js";
import { idOf } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import { withLease } from "./leases.js";
import type { Uses } from "./uses.js";

/** Changes an instance's policy, alarm and leases. These are no operations, since only the record changes. */
export class Settings {
  constructor(
    private readonly journal: Journal,
    private readonly uses: Uses,
  ) {}

  updatePolicy(request: UpdateInstanceRequest): Promise<InstanceRecord> {
    return this.#change(request.instanceId, "update", (record, tx) => {
      record.instance.policy = updatedPolicy(tx, record, request);
      // A new TTL runs from now.
      if (request.updateMask?.paths.some((path) => path.endsWith("ttl_seconds")))
        this.uses.touch(idOf(record));
    });
  }

  setAlarm({ instanceId, wakeAt }: SetWakeRequest): Promise<InstanceRecord> {
    return this.#change(instanceId, "set the alarm of", (record, tx) => {
      checkFuture(tx, "The time to wake", wakeAt);
      record.instance.wakeAt = wakeAt;
    });
  }

  /** A lease is in the journal, so a restart of the node does not end it. */
  setLease(idOrName: string, name: string, seconds: number): Promise<InstanceRecord> {
    return this.#change(idOrName, "keep awake", (record, tx) => {
      record.instance.leases = withLease(record, name, seconds, tx.nowMs);
      this.uses.touch(idOf(record));
    });
  }

  #change(
    idOrName: string,
    action: string,
    change: (record: InstanceRecord, tx: Transaction) => void,
  ) {
    return this.journal.commit((tx) => {
      const record = tx.edit(idOf(tx.read.instance(idOrName)));
      if (record.instance.state === InstanceState.DESTROYED) {
        throw wrongState(record.instance, action, ErrorReason.INVALID_SPEC);
      }
      change(record, tx);
      return record;
    });
  }
}
