import pLimit from "p-limit";
import { decodeTime } from "ulid";
import { newId } from "../core/ids.js";
import { type BackupPart, type Head, HeadSchema } from "../gen/barista/journal/v1/bucket_pb.js";
import { CapsuleObjectType } from "../gen/barista/node/v1alpha1/node_pb.js";
import { type Bucket, objectsOf, partsOf, subjectOf } from "./bucket.js";

const AT_ONCE = 8;
const BATCH = 256;
/** A claim lives for three requests, so one that is this old belongs to a node that has died. */
const CLAIM_LIFE_MS = 24 * 3_600_000;

/** Gives the heads that the bucket ought to have besides those named, or throws if one cannot be had. */
export type OtherHeads = (found: Set<string>, signal: AbortSignal) => AsyncIterable<Head>;

/** Removes the objects that no head needs. Any number of nodes may upload or collect meanwhile. */
export async function collect(
  bucket: Bucket,
  otherHeads: OtherHeads,
  nowMs: number,
  signal: AbortSignal,
): Promise<void> {
  const { objects } = bucket;
  const generation = await bucket.addMark(
    "generation",
    await bucket.generation(signal),
    newId(),
    signal,
  );
  const needed = new Set<string>();
  /** What many instances have in common is worth a hint in the new generation. */
  const common = new Map<string, BackupPart>();
  function keep(head: Head | undefined, isDoubtful = false): void {
    for (const part of head ? partsOf(head) : []) {
      for (const name of objectsOf(part)) needed.add(name);
      const isCommon = part.type !== CapsuleObjectType.DISK || head?.template;
      // An earlier collection may be about to remove what a claim or a lost head names.
      if (part.identity && isCommon && !isDoubtful) common.set(part.identity, part);
    }
  }
  async function forEach(prefix: string, work: (name: string) => Promise<unknown>): Promise<void> {
    const inTurn = pLimit(AT_ONCE);
    const batch: string[] = [];
    const flush = () => Promise.all(batch.splice(0).map((name) => inTurn(work, name)));
    for await (const name of objects.list(prefix, signal))
      if (batch.push(name) === BATCH) await flush();
    await flush();
  }

  // A claim goes only once its head is there, so the claims are read first.
  await forEach("claims/", async (name) => {
    if (decodeTime(name.slice("claims/".length)) < nowMs - CLAIM_LIFE_MS)
      await objects.delete(name, signal);
    else keep(await bucket.message(HeadSchema, name, signal), true);
  });
  const found = new Set<string>();
  await forEach("heads/", async (name) => {
    const head = await bucket.message(HeadSchema, name, signal);
    if (head) found.add(name);
    keep(head ?? (await bucket.lastHead(subjectOf(name), signal))?.head);
  });
  // The objects of a head that the bucket has lost may be all that there is of a session.
  for await (const head of otherHeads(found, signal)) keep(head, true);
  // Uploads may by now rely on a later collection's hints, and that one does the work.
  if ((await bucket.generation(signal)) !== generation) return;

  const isOld = (name: string) => (name.split("/")[1] ?? "") < generation;
  await forEach("objects/", async (name) => {
    if (!needed.delete(name) && isOld(name)) await objects.delete(name, signal);
  });
  // What is still in the set is missing from the bucket, and an upload must send it anew.
  for (const part of common.values())
    if (!objectsOf(part).some((name) => needed.has(name)))
      await bucket.putHint(generation, part, signal);
  await forEach("hints/", async (name) => isOld(name) && objects.delete(name, signal));
  await forEach(
    "marks/generation/",
    async (name) => name < `marks/generation/${generation}` && objects.delete(name, signal),
  );
}
