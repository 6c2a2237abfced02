import { randomBytes } from "node:crypto";
import type { InstanceRecord } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import type { Run } from "./run.js";

/** What a node shows an instance's agent. */
export const newToken = () => randomBytes(32).toString("hex");

/** Wipes a destroyed instance's token and environment. Until now its snapshots may have needed them. */
export function forgetSecrets(run: Run, tx: Transaction): void {
  const record = tx.edit(run.instanceId);
  const { process } = record.instance.spec;
  record.bootstrap = undefined;
  record.inheritedToken = "";
  if (process) process.env = {};
  run.afterwards.push(() => run.services.journal.eraseDeleted());
}

/** Shorter values, such as `1` or `true`, are no secrets and would be found everywhere. */
const MIN_SECRET_LENGTH = 8;

/** A guest's text with the name of each of the instance's own variables in the place of its value. */
export function withoutSecrets(text: string, { instance, bootstrap }: InstanceRecord): string {
  return Object.entries({ ...instance.spec.process?.env, TOKEN: bootstrap?.token ?? "" })
    .filter(([, value]) => value.length >= MIN_SECRET_LENGTH)
    .sort(([, a], [, b]) => b.length - a.length)
    .reduce((rest, [name, value]) => rest.replaceAll(value, () => `$${name}`), text);
}
