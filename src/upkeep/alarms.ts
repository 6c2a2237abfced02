import { timestampMs } from "@bufbuild/protobuf/wkt";
import { BaristaError } from "../core/errors.js";
import { ErrorReason, EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Admission } from "../instances/verb.js";
import { resume, start } from "../instances/verbs/index.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import { type Context, degrade, repeat, TICK_MS } from "./repeat.js";
import { noteWake } from "./waker.js";

const CAUSE = "the alarm";
const OVERTAKEN = new Error("The alarm or the instance has changed.");

const alarmOf = ({ instance: { wakeAt } }: InstanceRecord) => wakeAt && timestampMs(wakeAt);

/** Fires the alarms that are due. One that cannot be acted on now stays set, and is tried again. */
export function ringAlarms(context: Context): Promise<void> {
  const { services } = context;
  let reported = new Set<string>();

  return repeat(context, "alarms", TICK_MS, async () => {
    const waiting = new Set<string>();
    for (const record of services.journal.read.instancesWithAlarmBy(services.clock.now())) {
      const refusal = await ring(context, record).catch((caught) =>
        caught === OVERTAKEN ? undefined : BaristaError.from(caught),
      );
      if (!refusal || refusal.reason === ErrorReason.CONCURRENT_OPERATION) continue;
      const alarm = `${idOf(record)} ${alarmOf(record)}`;
      waiting.add(alarm);
      if (reported.has(alarm)) continue;
      await degrade(services, idOf(record), `${CAUSE} must wait: ${refusal.message}`);
    }
    reported = waiting;
  });
}

/** The alarm is cleared in the transaction that acts on it, so it fires once whatever crashes. */
async function ring({ services, engine }: Context, record: InstanceRecord): Promise<undefined> {
  const instanceId = idOf(record);
  const { state } = record.instance;

  function take(tx: Transaction): void {
    const current = tx.edit(instanceId);
    if (alarmOf(current) !== alarmOf(record) || current.instance.state !== state) throw OVERTAKEN;
    current.instance.wakeAt = undefined;
  }
  function trigger(admission: Admission): void {
    take(admission.tx);
    noteWake(admission, instanceId, CAUSE);
  }
  const only = (type: EventType, message: string) =>
    services.journal.commit((tx) => {
      take(tx);
      tx.emit({ type, instanceId, message });
    });

  if (state === InstanceState.PAUSED) {
    await engine.submit(resume, { target: { case: "instanceId", value: instanceId } }, { trigger });
  } else if (state === InstanceState.STOPPED || state === InstanceState.CREATED) {
    await engine.submit(start, { instanceId }, { trigger });
  } else if (state === InstanceState.RUNNING) {
    // Otherwise it could fall asleep the next moment, with no alarm left to wake it.
    services.activity.touch(instanceId);
    services.activity.noteWork(instanceId);
    await only(EventType.WAKE_FIRED, CAUSE);
  } else if (state === InstanceState.FAILED) {
    await only(EventType.DEGRADATION, `${CAUSE} did not wake the instance, because it is FAILED`);
  }
}
