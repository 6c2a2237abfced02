// Fills a new node with all that a bucket has.
import { timestampMs } from "@bufbuild/protobuf/wkt";
import pLimit from "p-limit";
import { subjectOf } from "../bucket/bucket.js";
import { messageOf } from "../core/errors.js";
import { isUlid } from "../core/ids.js";
import type { Head } from "../gen/barista/journal/v1/bucket_pb.js";
import { adoptTemplate, type FoundHead } from "./adoption.js";
import type { Backups } from "./backups.js";
import { latestIn, snapshotOf } from "./contents.js";
import type { Stores } from "./stores.js";
import { TEMPLATE_PREFIX } from "./templates.js";

const AT_ONCE = 8;

/** It passes over what the journal has, so it can be done again. It gives false if anything is left behind. */
export async function recoverAll(
  { bucket, journal }: Stores,
  backups: Backups,
  signal: AbortSignal,
): Promise<boolean> {
  const { read } = journal;
  const subjects = [...new Set((await bucket.names("heads/", signal)).map(subjectOf))];
  const isWanted = (it: string) =>
    isUlid(it)
      ? (read.findInstance(it)?.hasLeft ?? true)
      : it.startsWith(TEMPLATE_PREFIX) && !read.heads.summary(it);
  let isWhole = true;
  const attempt = <T>(subject: string, work: Promise<T>) =>
    work.catch(async (error) => {
      isWhole = false;
      await journal.degrade(
        "",
        `${subject} was not recovered, and is tried again at the next start: ${messageOf(error)}`,
      );
      return undefined;
    });
  const inTurn = pLimit(AT_ONCE);
  const found = await Promise.all(
    subjects.map((it) =>
      attempt(
        it,
        inTurn(() => (isWanted(it) ? bucket.lastHead(it, signal) : undefined)),
      ),
    ),
  );

  async function adopt({ name, head }: FoundHead): Promise<void> {
    const { template, record, isAtRest } = head;
    if (!template) {
      const { executionEpoch = 0n, held = false } = record?.instance ?? {};
      return backups.adopt(
        { name, head },
        { epoch: executionEpoch + 1n, held: held || !isAtRest },
        signal,
      );
    }
    await journal.commit(
      (tx) =>
        tx.read.of(template.project).findTemplate(template.name) ??
        adoptTemplate(tx, { name, head }),
    );
  }
  // The latest comes first, so that a name and a volume are those that it had.
  const heads = found
    .filter((it) => it !== undefined)
    .sort((a, b) => timeOf(b.head) - timeOf(a.head));
  for (const it of heads) await attempt(subjectOf(it.name), adopt(it));
  return isWhole;
}

function timeOf(head: Head): number {
  const latest = latestIn(head);
  const time = head.template?.createdAt ?? latest?.volumesTakenAt ?? snapshotOf(latest)?.createdAt;
  return time ? timestampMs(time) : 0;
}
