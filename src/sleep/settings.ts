import { create } from "@bufbuild/protobuf";
import { wrongState } from "../core/states.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import type {
  SetWakeRequest,
  UpdateInstanceRequest,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { ErrorReason, InstanceState, ProcessSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Addresses } from "../instances/addresses.js";
import { changedNetwork, checkSecretsExist, isChange } from "../instances/admission/network.js";
import { changesSpec, checkFuture, updatedPolicy } from "../instances/admission/policy.js";
import { checkCanEnforce, checkSize, checkSpec } from "../instances/admission/spec-checks.js";
import { reportIfUntrusting } from "../instances/mediator.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Journal } from "../journal/journal.js";
import type { InstanceRecord } from "../journal/records.js";
import { idOf } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import { withLease } from "./leases.js";
import type { Uses } from "./uses.js";

export interface SettingsNeeds {
  journal: Journal;
  uses: Uses;
  sandboxes: Sandboxes;
  addresses: Addresses;
}

/** Changes an instance's policy, network, labels, variables, alarm and leases. These are no operations, since its state stays. */
export class Settings {
  constructor(private readonly needs: SettingsNeeds) {}

  /** It resolves once a changed network is in force. */
  async update(request: UpdateInstanceRequest, caller?: Caller): Promise<InstanceRecord> {
    const { uses, sandboxes, addresses } = this.needs;
    const updated = await this.#change(request.instanceId, "update", (record, tx) => {
      const { instance } = record;
      instance.policy = updatedPolicy(tx, record, request);
      if (isChange(request)) {
        instance.spec.network = changedNetwork(instance.spec.network, request, caller);
        checkSecretsExist(tx.read, instance.project, request.network);
        checkCanEnforce(instance.spec, sandboxes.runtimeOf(record));
        checkSize(instance.spec);
        reportIfUntrusting(tx, record, request.network);
      }
      if (changesSpec(request)) changeSpec(record, request);
      // A new TTL runs from now.
      if (request.updateMask?.paths.some((path) => path.endsWith("ttl_seconds")))
        uses.touch(idOf(record));
    });
    if (isChange(request)) await addresses.applyNetworkOf(updated);
    return updated;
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
      this.needs.uses.touch(idOf(record));
    });
  }

  #change(
    idOrName: string,
    action: string,
    change: (record: InstanceRecord, tx: Transaction) => void,
  ) {
    return this.needs.journal.commit((tx) => {
      const record = tx.edit(idOf(tx.read.instance(idOrName)));
      if (record.instance.state === InstanceState.DESTROYED) {
        throw wrongState(record.instance, action, ErrorReason.INVALID_SPEC);
      }
      change(record, tx);
      return record;
    });
  }
}

function changeSpec(record: InstanceRecord, { labels, removeLabels, env }: UpdateInstanceRequest) {
  const { spec } = record.instance;
  for (const key of removeLabels) delete spec.labels[key];
  Object.assign(spec.labels, labels);
  if (Object.keys(env).length > 0) {
    spec.process ??= create(ProcessSchema);
    for (const own of [spec.process, record.bootstrap]) Object.assign(own?.env ?? {}, env);
    record.envIsChanged = true;
  }
  checkSpec(spec);
}
