// Keeps the heads of templates in line with the journal.
import { create } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { againIfOvertaken } from "../bucket/bucket.js";
import { newId } from "../core/ids.js";
import { HeadSchema, HeadSummarySchema } from "../gen/barista/journal/v1/bucket_pb.js";
import type { TemplateRecord } from "../gen/barista/journal/v1/journal_pb.js";
import { isOffloaded } from "../journal/records.js";
import type { DamagedSnapshots } from "./damaged.js";
import type { Remains } from "./remains.js";
import { Sender } from "./sender.js";
import { removeHeads, type Stores } from "./stores.js";
import { subjectOfTemplate, TEMPLATE_PREFIX } from "./templates.js";

export class TemplateUploader {
  readonly #inTurn = pLimit(1);

  constructor(
    private readonly needs: Stores,
    private readonly damaged: DamagedSnapshots,
    private readonly remains: Remains,
  ) {}

  /** Gives false if the bucket has lost the template's head. Then the next `sync` sends any files that the node has. */
  checkHead(subject: string, signal: AbortSignal): Promise<boolean> {
    const { journal, bucket } = this.needs;
    return this.#inTurn(async () => {
      const name = journal.read.heads.summary(subject)?.name;
      if (!name) return true;
      const names = await bucket.names(`heads/${subject}/`, signal);
      if (names.includes(name)) return true;
      await journal.commit((tx) => {
        const manifest = tx.read.findSnapshot(
          tx.read.heads.find(subject)?.template?.snapshotId ?? "",
        );
        if (manifest && !isOffloaded(manifest)) tx.heads.delete(subject);
      });
      const offloaded = names.length === 0 && journal.read.heads.find(subject);
      if (offloaded)
        await againIfOvertaken(() => this.remains.restoreTemplate(name, offloaded, signal));
      return false;
    });
  }

  /** Uploads the templates that are new, and removes the heads of those that are gone. */
  sync(signal: AbortSignal): Promise<void> {
    const { journal, bucket } = this.needs;
    const { read } = journal;
    return this.#inTurn(async () => {
      const stored = read.heads.subjects().filter((it) => it.startsWith(TEMPLATE_PREFIX));
      const wanted = new Map(read.templates().map((it) => [subjectOfTemplate(bucket.key, it), it]));
      const failed: { template: TemplateRecord; error: unknown }[] = [];
      for (const [subject, template] of wanted) {
        if (stored.includes(subject)) continue;
        await againIfOvertaken(() => this.#send(subject, template, signal)).catch((error) =>
          failed.push({ template, error }),
        );
        signal.throwIfAborted();
      }
      for (const subject of stored.filter((it) => !wanted.has(it))) {
        const { project = "", name = "" } = read.heads.find(subject)?.template ?? {};
        const isReadable = [...wanted.values()].some(
          (it) => it.project === project && it.name === name,
        );
        // A row that cannot be read is no template that is gone.
        if (!isReadable && read.hasTemplateRow(project, name)) continue;
        // One that has been made again stays until its successor is there.
        if (!failed.some(({ template }) => template.project === project && template.name === name))
          await removeHeads(this.needs, subject, undefined, signal);
      }
      if (failed[0]) throw failed[0].error;
    });
  }

  async #send(subject: string, template: TemplateRecord, signal: AbortSignal): Promise<void> {
    const { journal, bucket, sandboxes } = this.needs;
    const manifest = journal.read.findSnapshot(template.snapshotId);
    if (!manifest || !sandboxes.runtimeOf(manifest).capabilities.capsuleExport) return;
    const generation = await bucket.generation(signal);
    const backup = await this.damaged.unlessDamaged(manifest, "", () =>
      new Sender(this.needs, generation, []).snapshot(manifest, false, signal),
    );
    if (!backup) return;
    const name = `heads/${subject}/${newId()}`;
    const head = create(HeadSchema, { template, snapshots: [backup] });
    await bucket.publish(name, head, generation, signal);
    await journal.commit((tx) => tx.heads.put(subject, create(HeadSummarySchema, { name }), head));
  }
}
