import { createHash } from "node:crypto";
import type { MessageInitShape } from "@bufbuild/protobuf";
import {
  clone,
  create,
  type DescMessage,
  type MessageShape,
  toBinary,
  toJson,
} from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { BaristaError, invalid } from "../core/errors.js";
import { newId } from "../core/ids.js";
import { OperationRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import type { Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  ErrorDetailSchema,
  ErrorReason,
  OperationState,
  OperationStepSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { OperationRecord } from "../journal/records.js";
import { asOperationRecord } from "../journal/records.js";
import { Transaction } from "../journal/transaction.js";
import { beginStep, endOperation } from "./progress.js";
import type { Admission, Submission, Verb } from "./verb.js";

/** The target has an operation in progress, or requests that came earlier are waiting for it. */
export class Busy extends BaristaError {
  constructor(
    readonly targetId: string,
    displayName: string,
    readonly open?: Operation,
  ) {
    const what = open
      ? `A ${open.kind} of ${displayName} is in progress (operation ${open.opId})`
      : `Other requests are waiting for ${displayName}`;
    super(ErrorReason.CONCURRENT_OPERATION, `${what}. Try again when it has ended.`);
  }
}

/** Another operation must be done on the target first. */
export class NeedsFirst extends Error {
  constructor(
    readonly targetId: string,
    readonly verb: Verb<DescMessage, never>,
    readonly request: MessageInitShape<DescMessage>,
  ) {
    super(`A ${verb.kind} must come first.`);
  }
}

export interface AdmitOptions extends Pick<Submission, "key" | "caller" | "trigger"> {
  /** Whether the request must let others go first, even though the target is free. */
  mustWait?(targetId: string): boolean;
}

/** Decides on a request, and stores its operation with the plan. A known key gives the earlier one. */
export function admit<Desc extends DescMessage>(
  tx: Transaction,
  verb: Verb<Desc, never>,
  init: MessageInitShape<Desc>,
  { key, caller, trigger, mustWait }: AdmitOptions = {},
): { record: OperationRecord; isNew: boolean } {
  const request = clone(verb.request, create(verb.request, init));
  const requestHash = key === undefined ? "" : hashOf(verb, request);
  const earlier = key === undefined ? undefined : tx.read.wholeNode.operationWithKey(key);
  if (earlier && earlier.requestHash !== requestHash) throw reusedKey(earlier.operation);
  if (earlier) return { record: earlier, isNew: false };

  const draft = asOperationRecord(
    create(OperationRecordSchema, {
      operation: {
        opId: newId(),
        kind: verb.kind,
        state: OperationState.RUNNING,
        createdAt: timestampFromMs(tx.nowMs),
        requestedBy: caller?.name,
      },
      caller,
      requestHash,
      notes: {},
      isComposite: verb.isComposite,
    }),
  );
  let isSkipped = false;
  const admission: Admission = {
    tx,
    draft,
    claim(targetId, displayName) {
      const open = tx.read.openOperationOn(targetId)?.operation;
      if (open || mustWait?.(targetId)) throw new Busy(targetId, displayName, open);
      draft.operation.instanceId = targetId;
    },
    takeOver(targetId, message) {
      draft.operation.instanceId = targetId;
      const open = tx.read.openOperationOn(targetId);
      if (!open) return undefined;
      open.failure = create(ErrorDetailSchema, {
        reason: ErrorReason.CONCURRENT_OPERATION,
        message,
      });
      endOperation(tx, open);
      tx.putOperation(open);
      return open;
    },
    skip() {
      isSkipped = true;
    },
    runFirst(first, itsRequest) {
      throw new NeedsFirst(draft.operation.instanceId, first, itsRequest);
    },
    check: (other, itsRequest) =>
      void admit(new Transaction(tx.read, tx.nowMs), other, itsRequest, { caller }),
  };
  trigger?.(admission);
  verb.admit?.(request, admission);
  draft.operation.project = tx.projectOf(draft.operation.instanceId);

  if (isSkipped) {
    endOperation(tx, draft);
  } else {
    const planned = verb.steps.filter((step) => step.isPlanned?.(request, admission) ?? true);
    draft.operation.steps = planned.map(({ name }) => create(OperationStepSchema, { name }));
    draft.request = toBinary(verb.request, request);
    beginStep(tx, draft);
  }
  tx.putOperation(draft, key);
  return { record: draft, isNew: true };
}

/** Equal requests have equal hashes, in whatever order a client wrote their maps. */
function hashOf<Desc extends DescMessage>(
  verb: Verb<Desc, never>,
  request: MessageShape<Desc>,
): string {
  const sortKeys = (_key: string, value: unknown) =>
    value && typeof value === "object" && !Array.isArray(value)
      ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)))
      : value;
  const text = JSON.stringify([verb.kind, toJson(verb.request, request)], sortKeys);
  return createHash("sha256").update(text).digest("hex");
}

function reusedKey({ kind, opId }: Operation): Error {
  return invalid(
    `This idempotency key was used for a different request (${kind}, operation ${opId}). Use a new key.`,
  );
}
