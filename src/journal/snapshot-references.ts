// A snapshot stays for as long as something refers to it.
import type { Queries } from "./queries.js";
import type { Transaction } from "./transaction.js";

/** Its instance's list of snapshots, which has the pause, the checkpoints and the names. */
export const LIST = "list";
export const byTemplate = (name: string) => `template ${name}`;
/** An open operation that makes a fork or a template from it. */
export const byOperation = (opId: string) => `operation ${opId}`;

export function referencesTo(read: Queries, snapshotId: string): string[] {
  const operations = read
    .openOperations()
    .filter(({ notes }) => notes.sourceSnapshotId === snapshotId);
  return [
    ...(read.isListed(snapshotId) ? [LIST] : []),
    ...read.templateNamesOf(snapshotId).map(byTemplate),
    ...operations.map(({ operation }) => byOperation(operation.opId)),
  ];
}

export function hasOtherReferences(read: Queries, snapshotId: string, ...known: string[]): boolean {
  return referencesTo(read, snapshotId).some((it) => !known.includes(it));
}

/** Deletes the manifest if these references, which the transaction ends, were the last. */
export function deleteIfLast(tx: Transaction, snapshotId: string, ...ended: string[]): void {
  if (!hasOtherReferences(tx.read, snapshotId, ...ended)) tx.deleteSnapshot(snapshotId);
}
