import { required } from "../core/required.js";
import { InstanceState, TtlAction } from "../gen/barista/node/v1alpha1/node_pb.js";
import { deadlineOf, type InstanceRecord, idOf } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import { Expiry, WARNING_LEAD_MS } from "./expiry.js";
import { type Context, repeat, TICK_MS } from "./repeat.js";

/** Applies the fixed deadlines of all instances. Each is cleared in the transaction that acts on it. */
export function enforceDeadlines(context: Context): Promise<void> {
  const { journal, clock } = context.services;
  let near = new Map<string, Expiry>();

  return repeat(context, "deadlines", TICK_MS, async () => {
    const records = journal.read.instancesWithDeadlineBy(clock.now() + WARNING_LEAD_MS);
    const keyOf = (record: InstanceRecord) => `${idOf(record)} ${deadlineOf(record).atMs}`;
    near = new Map(
      records.map(keyOf).map((key) => [key, near.get(key) ?? new Expiry(context, "the deadline")]),
    );
    await Promise.all(
      records.map((record) =>
        enforce(context, record, required(near.get(keyOf(record)), "an expiry")),
      ),
    );
  });
}

async function enforce({ services }: Context, record: InstanceRecord, expiry: Expiry) {
  const { atMs, action } = deadlineOf(record);
  const leftMs = atMs - services.clock.now();
  const applies = ({ instance }: InstanceRecord) =>
    action === TtlAction.DESTROY || instance.state === InstanceState.RUNNING;

  /** Clears the deadline, unless it has been changed meanwhile. */
  function take(tx: Transaction): boolean {
    const current = tx.edit(idOf(record));
    const now = deadlineOf(current);
    if (now.atMs !== atMs || now.action !== action) return false;
    required(current.instance.policy, "a policy").deadline = undefined;
    return true;
  }

  if (applies(record)) {
    await expiry.warn(record, action, leftMs);
    if (leftMs <= 0)
      await expiry.act(record, action, ({ tx }) => applies(tx.edit(idOf(record))) && take(tx));
  } else if (leftMs <= 0) {
    await services.journal.commit((tx) => {
      const current = tx.read.instance(idOf(record));
      // An operation in progress, or the end of a drain, may yet leave the instance running.
      const mayRun = tx.read.openOperationOn(idOf(record)) || current.resumeAtStart;
      if (!mayRun && !applies(current)) take(tx);
    });
  }
}
