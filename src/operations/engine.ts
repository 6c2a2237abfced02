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
import { required } from "../core/required.js";
import { OperationRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import { type Operation, OperationState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { asOperationRecord, type OperationRecord } from "../journal/records.js";
import { beginStep, Runner } from "./runner.js";
import type { Services } from "./services.js";
import type { Admission, Verb } from "./verb.js";

export interface Submission {
  /** The client's idempotency key. The node's own operations have none. */
  key?: string;
  /** Runs first in the admitting transaction, to note why the node itself acts, or to throw. */
  trigger?(admission: Admission): void;
}

/** Accepts operations, and sees each of them to its end. */
export class Engine {
  /** The latest runner for each instance, and for each operation that has no instance. */
  readonly #runners = new Map<string, Runner>();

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
    const { record, isNew } = await this.services.journal.commit((tx) => {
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
            steps: verb.steps.map(({ name }) => ({ name })),
          },
          request: toBinary(verb.request, request),
          requestHash,
          notes: {},
        }),
      );
      const admission = { tx, services: this.services, draft };
      trigger?.(admission);
      verb.admit(request, admission);
      beginStep(tx, draft);
      tx.putOperation(draft, key);
      return { record: draft, isNew: true };
    });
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

  /** Resolves when the operations now in progress have ended and tidied up. */
  async idle(): Promise<void> {
    await Promise.all([...this.#runners.values()].map(({ ended }) => ended));
  }

  #start(verb: Verb, record: OperationRecord, how: "accepted" | "interrupted"): void {
    const lane = record.operation.instanceId || record.operation.opId;
    const runner = new Runner(this.services, verb, record, how, this.#runners.get(lane));
    this.#runners.set(lane, runner);
    void runner.ended.then(() => {
      if (this.#runners.get(lane) === runner) this.#runners.delete(lane);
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
