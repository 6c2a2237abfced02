import { BaristaError } from "../core/errors.js";
import { ErrorReason, EventType, TtlAction } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Admission } from "../instances/verb.js";
import { destroy, pause, stop } from "../instances/verbs/index.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { type Context, degrade } from "./repeat.js";

const STOP_GRACE_SECONDS = 10;
export const WARNING_LEAD_MS = 60_000;

/** The event with which each kind of expiry announces its operation. */
const FIRED = {
  "the TTL": { type: EventType.TTL_WARNING, message: "the TTL has passed" },
  "the deadline": { type: EventType.TTL_WARNING, message: "the deadline has passed" },
  "the idle declaration": { type: EventType.IDLE_FIRED, message: "the workload is idle" },
};

/** An instance's TTL, its deadline or its idleness, as it comes near and passes. */
export class Expiry {
  #hasWarned = false;
  #refusal = "";

  constructor(
    private readonly context: Context,
    private readonly what: keyof typeof FIRED,
  ) {}

  /** Warns once on each approach. */
  async warn(record: InstanceRecord, action: TtlAction, leftMs: number): Promise<void> {
    if (this.#hasWarned) return;
    const verb = this.#verbFor(record, action).kind;
    const message = `${this.what} will ${verb} the instance in ${Math.max(0, Math.round(leftMs / 1000))} s`;
    await this.context.services.journal.commit((tx) =>
      tx.emit({ type: EventType.TTL_WARNING, instanceId: idOf(record), message }),
    );
    this.#hasWarned = true;
  }

  recede(): void {
    this.#hasWarned = false;
  }

  /** Submits the action, provided that `take` still finds it due in the admitting transaction. */
  async act(record: InstanceRecord, action: TtlAction, take: (it: Admission) => boolean) {
    const { engine, services } = this.context;
    const instanceId = idOf(record);
    const verb = this.#verbFor(record, action);
    const overtaken = new Error("It is no longer due.");
    const trigger = (admission: Admission) => {
      if (!take(admission)) throw overtaken;
      const { tx, draft } = admission;
      const cause = { instanceId, opId: draft.operation.opId };
      draft.notes.trigger = this.what;
      tx.emit({ ...FIRED[this.what], ...cause });
      if (verb === stop && action !== TtlAction.STOP) {
        const message = `the ${record.instance.runtime} runtime cannot keep memory, so ${this.what} stops the instance and does not pause it`;
        draft.operation.degraded = message;
        tx.emit({ type: EventType.DEGRADATION, ...cause, message });
      }
    };
    try {
      // Each verb takes the fields that it has.
      const { keepSnapshots } = record.instance.policy ?? {};
      const request = { instanceId, graceSeconds: STOP_GRACE_SECONDS, keepSnapshots };
      await engine.submit<typeof verb.request>(verb, request, { trigger });
    } catch (caught) {
      const { reason, message } = BaristaError.from(caught);
      const passes = caught === overtaken || reason === ErrorReason.CONCURRENT_OPERATION;
      if (passes || message === this.#refusal) return;
      await degrade(
        services,
        instanceId,
        `the ${verb.kind} for ${this.what} must wait: ${message}`,
      );
      this.#refusal = message;
    }
  }

  #verbFor(record: InstanceRecord, action: TtlAction) {
    if (action === TtlAction.DESTROY) return destroy;
    const { capabilities } = this.context.services.sandboxes.runtimeOf(record);
    return action === TtlAction.STOP || !capabilities.memorySnapshot ? stop : pause;
  }
}
