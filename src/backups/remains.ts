// When the bucket has lost a head, the journal still says where the files are. For those that are only in the
// bucket, a new head must name them before a collection takes them.
import { create } from "@bufbuild/protobuf";
import { objectsOf, partsOf } from "../bucket/bucket.js";
import { type Head, HeadSchema } from "../gen/barista/journal/v1/bucket_pb.js";
import { type InstanceRecord, idOf, isOffloaded } from "../journal/records.js";
import { snapshotIdIn } from "./contents.js";
import type { Stores } from "./stores.js";

export class Remains {
  /** These are looked for first, so that each further try costs one request. */
  readonly #missing = new Set<string>();
  readonly #reported = new Set<string>();

  constructor(private readonly stores: Pick<Stores, "journal" | "bucket">) {}

  /** The offloaded part of the instance's head, or an empty head unless the bucket has all of that. */
  async ofInstance(record: InstanceRecord, signal: AbortSignal): Promise<Head> {
    const { read } = this.stores.journal;
    const { rest, snapshots = [] } = read.heads.find(idOf(record)) ?? {};
    const offloaded = read
      .snapshots(idOf(record))
      .filter(isOffloaded)
      .map((it) => it.snapshot.snapshotId);
    const head = create(HeadSchema, {
      rest: record.isOffloaded ? rest : undefined,
      snapshots: snapshots.filter((it) => offloaded.includes(snapshotIdIn(it))),
    });
    return (await this.#isWhole(head, signal)) ? head : create(HeadSchema);
  }

  /** Writes an offloaded template's head again, or reports once that the template is lost. */
  async restoreTemplate(name: string, head: Head, signal: AbortSignal): Promise<void> {
    const { journal, bucket } = this.stores;
    const generation = await bucket.generation(signal);
    if (await this.#isWhole(head, signal)) return bucket.publish(name, head, generation, signal);
    if (this.#reported.has(name)) return;
    this.#reported.add(name);
    await journal.degrade(
      "",
      `the bucket no longer has all of the template ${head.template?.name}. Put its content back, or make the template again`,
    );
  }

  async #isWhole(head: Head, signal: AbortSignal): Promise<boolean> {
    const names = partsOf(head).flatMap(objectsOf);
    for (const name of new Set([...names.filter((it) => this.#missing.has(it)), ...names])) {
      if (await this.stores.bucket.findIntact(name, signal)) continue;
      this.#missing.add(name);
      return false;
    }
    return true;
  }
}
