// A template has a head of its own, since it outlives its instance.
import type { StoreKey } from "../bucket/store-key.js";
import type { TemplateRecord } from "../gen/barista/journal/v1/journal_pb.js";
import type { Queries } from "../journal/queries.js";

export const TEMPLATE_PREFIX = "template-";

/** A template that is made again has another. */
export function subjectOfTemplate(
  key: StoreKey,
  { project, name, snapshotId, createdAt }: TemplateRecord,
): string {
  return (
    TEMPLATE_PREFIX +
    key.nameOf([project, name, snapshotId, createdAt?.seconds, createdAt?.nanos].join())
  );
}

export function templateSubjects(read: Queries, key: StoreKey, snapshotId: string): string[] {
  return read
    .templates()
    .filter((it) => it.snapshotId === snapshotId)
    .map((it) => subjectOfTemplate(key, it));
}
