import { createHash } from "node:crypto";
import {
  create,
  type DescMessage,
  type MessageInitShape,
  toBinary,
  toJson,
} from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { invalid } from "../core/errors.js";
import { newId } from "../core/ids.js";
import { milestone } from "../core/milestones.js";
import { required } from "../core/required.js";
import { OperationRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import {
  type Operation,
  OperationState,
  OperationStepSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { asOperationRecord, type OperationRecord } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import { beginStep, type LaneWork, Runner } from "./runner.js";
import type { Services } from "./services.js";
import type { Admission, Verb } from "./verb.js";

export interface Submission {
  /** The client's idempotency key. The node's own operations have none. */
  key?: string;
  /**
   * Runs first in the admitting transaction, to note why the node itself acts, or to throw. Like a
   * verb's `admit`, it changes nothing but the transaction and the draft.
   */
  trigger?(admission: Admission): void;
}

/** Accepts operations, and sees each of them to its end. */
export class Engine {
  /** The latest work on each instance, and each operation that has no instance. */
  readonly #lanes = new Map<string, LaneWork>();

  constructor(
    private readonly services: Services,
    private readonly verbs: Verb[],
  ) {}

  /** Resolves once the operation is durable. A refusal stores nothing, and leaves the key unused. */
  async submit<Desc extends DescMessage>(
    verb: Verb<Desc>,
    init: MessageInitShape<Desc>,
    { key, trigger }: Submission = {},
  ): Promise<Operation> {
    const request = create(verb.request, init);
    const requestHash = hashOf(verb.kind, toJson(verb.request, request));
    const admit = (tx: Transaction) => {
      const earlier = key === undefined ? undefined : tx.read.operationWithKey(key);
      if (earlier && earlier.requestHash !== requestHash) throw reusedKey(earlier.operation);
      if (earlier) return { record: earlier, isNew: false };

      const draft = asOperationRecord(
        create(OperationRecordSchema, {
          operation: {
            opId: newId(),
            kind: verb.kind,
            state: OperationState.RUNNING,
            createdAt: timestampFromMs(tx.nowMs),
          },
          request: toBinary(verb.request, request),
          requestHash,
          notes: {},
        }),
      );
      const admission = { tx, services: this.services, draft };
      trigger?.(admission);
      verb.admit(request, admission);
      const planned = verb.steps.filter((step) => step.isPlanned?.(request, admission) ?? true);
      draft.operation.steps = planned.map(({ name }) => create(OperationStepSchema, { name }));
      beginStep(tx, draft);
      tx.putOperation(draft, key);
      return { record: draft, isNew: true };
    };

    // While a substrate is down its instances stay as they are. A rehearsal shows which one to ask.
    const { journal, sandboxes } = this.services;
    const runtime = journal.rehearse((tx) => {
      const { record, isNew } = admit(tx);
      const { instanceId } = record.operation;
      return isNew && instanceId ? sandboxes.runtimeOf(tx.edit(instanceId)) : undefined;
    });
    await runtime?.probe();

    milestone(`${verb.kind}: the request arrives and is checked`);
    const { record, isNew } = await journal.commit(admit);
    milestone(`${verb.kind}: the journal takes it`);
    if (isNew) this.#start(verb, structuredClone(record), "accepted");
    return record.operation;
  }

  /** Takes up every operation that an earlier node left open. */
  recover(): void {
    for (const record of this.services.journal.read.openOperations()) {
      const verb = this.verbs.find(({ kind }) => kind === record.operation.kind);
      this.#start(required(verb, `the verb ${record.operation.kind}`), record, "interrupted");
    }
  }

  /** Resolves when the operations now in progress, on one instance or on all, have ended and tidied up. */
  async idle(instanceId?: string): Promise<void> {
    const lanes = instanceId ? [this.#lanes.get(instanceId)] : [...this.#lanes.values()];
    await Promise.all(lanes.map((work) => work?.ended));
  }

  /**
   * Does a chore on an instance, unless it is busy. An operation that comes meanwhile waits for it.
   * If the chore is begun, what the caller read of the instance just before is still true.
   */
  async unlessBusy(instanceId: string, chore: () => Promise<void>): Promise<void> {
    if (this.#lanes.has(instanceId) || this.services.journal.read.openOperationOn(instanceId))
      return;
    const doing = chore();
    const ended = doing.catch(() => {});
    this.#occupy(instanceId, { settled: ended, ended, cancel() {} });
    return doing;
  }

  #start(verb: Verb, record: OperationRecord, how: "accepted" | "interrupted"): void {
    const lane = record.operation.instanceId || record.operation.opId;
    this.#occupy(lane, new Runner(this.services, this, verb, record, how, this.#lanes.get(lane)));
  }

  #occupy(lane: string, work: LaneWork): void {
    this.#lanes.set(lane, work);
    void work.ended.then(() => {
      if (this.#lanes.get(lane) === work) this.#lanes.delete(lane);
    });
  }
}

/** Equal requests have equal hashes, in whatever order a client wrote their maps. */
function hashOf(kind: string, request: unknown): string {
  const sortKeys = (_key: string, value: unknown) =>
    value && typeof value === "object" && !Array.isArray(value)
      ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)))
      : value;
  return createHash("sha256")
    .update(JSON.stringify([kind, request], sortKeys))
    .digest("hex");
}

function reusedKey({ kind, opId }: Operation): Error {
  return invalid(
    `This idempotency key was used for a different request (${kind}, operation ${opId}). Use a new key.`,
  );
}
