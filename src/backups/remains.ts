// When the bucket has lost a head, the journal still says where the files are. For those that are only in the
// bucket, that keeps them from a collection, and a new head names them again.
import { create } from "@bufbuild/protobuf";
import { objectsOf, partsOf } from "../bucket/bucket.js";
import { type BackupPart, type Head, HeadSchema } from "../gen/barista/journal/v1/bucket_pb.js";
import { type InstanceRecord, idOf, isOffloaded } from "../journal/records.js";
import { snapshotIdIn } from "./contents.js";
import type { Stores } from "./stores.js";

export class Remains {
  /** These are looked for first, so that each further try costs one request. */
  readonly #missing = new Set<string>();
  readonly #reported = new Set<string>();

  constructor(private readonly stores: Pick<Stores, "journal" | "bucket">) {}

  /** The offloaded part of the instance's head, without any moment of which the bucket lacks something. */
  async ofInstance(record: InstanceRecord, signal: AbortSignal): Promise<Head> {
    const { read } = this.stores.journal;
    const { rest, snapshots = [] } = read.heads.find(idOf(record)) ?? {};
    const offloaded = read
      .snapshots(idOf(record))
      .filter(isOffloaded)
      .map((it) => it.snapshot.snapshotId);
    const head = create(HeadSchema);
    if (record.isOffloaded && rest && (await this.#isWhole(rest.parts, signal))) head.rest = rest;
    for (const backup of snapshots.filter((it) => offloaded.includes(snapshotIdIn(it))))
      if (await this.#isWhole(backup.parts, signal)) head.snapshots.push(backup);
    return head;
  }

  /** The journal's copies of the heads that are not among these names. */
  *besides(found: Set<string>): Iterable<Head> {
    const { heads } = this.stores.journal.read;
    for (const subject of heads.subjects()) {
      const head = !found.has(heads.summary(subject)?.name ?? "") && heads.find(subject);
      if (head) yield head;
    }
  }

  /** Writes an offloaded template's head again, or reports once that the template is lost. */
  async restoreTemplate(name: string, head: Head, signal: AbortSignal): Promise<void> {
    const { journal, bucket } = this.stores;
    const generation = await bucket.generation(signal);
    if (await this.#isWhole(partsOf(head), signal))
      return bucket.publish(name, head, generation, signal);
    if (this.#reported.has(name)) return;
    this.#reported.add(name);
    await journal.degrade(
      "",
      `the bucket no longer has all of the template ${head.template?.name}. Put its content back, or make the template again`,
    );
  }

  async #isWhole(parts: BackupPart[], signal: AbortSignal): Promise<boolean> {
    const names = parts.flatMap(objectsOf);
    for (const name of new Set([...names.filter((it) => this.#missing.has(it)), ...names])) {
      if (await this.stores.bucket.findIntact(name, signal)) continue;
      this.#missing.add(name);
      return false;
    }
    return true;
  }
}
