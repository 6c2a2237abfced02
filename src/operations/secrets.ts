import type { Transaction } from "../journal/transaction.js";
import type { Run } from "./run.js";

/** Wipes a destroyed instance's token and environment. Until now its snapshots may have needed them. */
export function forgetSecrets(run: Run, tx: Transaction): void {
  const record = tx.edit(run.instanceId);
  const { process } = record.instance.spec;
  record.bootstrap = undefined;
  if (process) process.env = {};
  run.afterwards.push(() => run.services.journal.eraseDeleted());
}
