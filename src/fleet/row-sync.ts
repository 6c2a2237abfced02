// Keeps the fleet's keys, secrets, quotas and templates alike on every node. Each side's changes since the last
// time go to the other. Where both have changed, etcd's wins.
import { hash } from "node:crypto";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { adoptTemplate } from "../backups/adoption.js";
import type { RowValues, SharedRows } from "../backups/shared-rows.js";
import { subjectOfTemplate } from "../backups/templates.js";
import type { Bucket } from "../bucket/bucket.js";
import { newId } from "../core/ids.js";
import { TemplateRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import type { Journal } from "../journal/journal.js";
import { byTemplate, deleteIfLast } from "../journal/snapshot-references.js";
import { allIn, type Changes, type KeyValues } from "./etcd.js";

/** It is written with every change, so that a node need look at nothing else. */
export const ROWS_VERSION = "rows-version";
/** Tells an etcd that has been emptied from one whose rows have all been deleted. */
const FLEET_ID = "fleet-id";
const LAST_SYNC = "fleet_rows";
const ROWS = "rows/";
const TEMPLATES = "templates/";

const hashOf = (value: Uint8Array | undefined) =>
  value && hash("sha256", value, "base64").slice(0, 22);

/** A node that has crashed before noting a row would otherwise take it for a new one of its own, and bring it back. */
const tombstoneOf = (path: string, value: Uint8Array) => `deleted/${path}/${hashOf(value)}`;
const NOTHING = new Uint8Array();

export class RowSync {
  readonly #inTurn = pLimit(1);

  constructor(
    private readonly needs: {
      store: KeyValues;
      journal: Journal;
      bucket: Bucket;
      rows: SharedRows;
      /** Throws if the bucket has had another owner since this node last used it. */
      checkIsCurrent(): Promise<void>;
    },
  ) {}

  sync(signal: AbortSignal): Promise<void> {
    return this.#inTurn(async () => {
      while (!(await this.#sync(signal)));
    });
  }

  /** An etcd that is new to this node knows nothing of what was revoked or destroyed while the node was away. */
  async checkMayWrite(): Promise<void> {
    const [pair] = await this.needs.store.get([FLEET_ID]);
    if (!pair || Buffer.from(pair.value).toString() !== this.#lastSync().fleetId)
      await this.needs.checkIsCurrent();
  }

  #lastSync(): { fleetId?: string; hashes?: [string, string][] } {
    return JSON.parse(this.needs.journal.read.setting(LAST_SYNC) ?? "{}");
  }

  /** Gives false if another node has changed a row meanwhile. */
  async #sync(signal: AbortSignal): Promise<boolean> {
    const { store, journal, bucket, rows } = this.needs;
    const fleetId = await this.#fleetId();
    const stored = this.#lastSync();
    if (stored.fleetId !== fleetId) await this.needs.checkIsCurrent();
    const last = new Map<string, string | undefined>(
      stored.fleetId === fleetId ? stored.hashes : [],
    );
    const remote = new Map<string, { value: Uint8Array; revision: bigint }>();
    for await (const { key, value, revision } of allIn(store, ROWS)) {
      const path = key.slice(ROWS.length);
      if (rows.takes(path) || path.startsWith(TEMPLATES))
        remote.set(path, { value: bucket.key.open(key, value), revision });
    }

    let isSettled = true;
    let failure: unknown;
    const [local, pending] = this.#local();
    for (const path of new Set([...remote.keys(), ...local.keys()])) {
      const [mine, theirs] = [local.get(path), remote.get(path)];
      // A row that cannot be read is no template that is gone.
      const [, project = "", name = ""] = path.split("/");
      const isDamaged =
        !mine && path.startsWith(TEMPLATES) && journal.read.hasTemplateRow(project, name);
      if (pending.has(path) || (isDamaged && last.has(path))) continue;
      // A quota may be set again just as it was. No other row ever has the same bytes twice.
      const wasDeleted = async () =>
        !!mine &&
        !theirs &&
        !path.startsWith("quotas/") &&
        !!(await store.get([tombstoneOf(path, mine)]))[0];
      try {
        if (hashOf(mine) === hashOf(theirs?.value)) last.set(path, hashOf(mine));
        else if (hashOf(theirs?.value) === last.get(path) && !(await wasDeleted())) {
          const key = ROWS + path;
          const changes: Changes = [
            [key, mine && bucket.key.seal(key, mine)],
            [ROWS_VERSION, NOTHING],
          ];
          if (!mine && theirs) changes.push([tombstoneOf(path, theirs.value), NOTHING]);
          if (await store.commit([[key, theirs?.revision ?? 0n]], changes))
            last.set(path, hashOf(mine));
          else isSettled = false;
        } else {
          await (path.startsWith(TEMPLATES)
            ? this.#applyTemplate(path, theirs?.value, signal)
            : rows.apply(path, theirs?.value));
          last.set(path, hashOf(theirs?.value));
        }
      } catch (error) {
        // A template that the bucket cannot give now must not hold up a key's revocation.
        failure ??= error;
      }
    }
    const text = JSON.stringify({
      fleetId,
      hashes: [...last].filter(([path, it]) => it && (local.has(path) || remote.has(path))),
    });
    if (text !== journal.read.setting(LAST_SYNC))
      await journal.commit((tx) => tx.putSetting(LAST_SYNC, text));
    if (failure) throw failure;
    return isSettled;
  }

  /** Also gives the templates that are not in the bucket yet, which no other node could use. */
  #local(): [RowValues, Set<string>] {
    const { journal, bucket, rows } = this.needs;
    const [values, pending] = [rows.read(), new Set<string>()];
    for (const template of journal.read.templates()) {
      const path = `${TEMPLATES}${template.project}/${template.name}`;
      values.set(path, toBinary(TemplateRecordSchema, template));
      if (!journal.read.heads.summary(subjectOfTemplate(bucket.key, template))) pending.add(path);
    }
    return [values, pending];
  }

  async #applyTemplate(
    path: string,
    value: Uint8Array | undefined,
    signal: AbortSignal,
  ): Promise<void> {
    const { journal, bucket, rows } = this.needs;
    const [, project = "", name = ""] = path.split("/");
    const found =
      value &&
      (await bucket.lastHead(
        subjectOfTemplate(bucket.key, fromBinary(TemplateRecordSchema, value)),
        signal,
      ));
    if (value && !found) throw new Error(`The bucket lacks the template ${name}.`);
    await journal.commit((tx) => {
      const present = tx.read.of(project).findTemplate(name);
      if (found) return adoptTemplate(tx, found);
      if (!present) return;
      tx.deleteTemplate(present);
      deleteIfLast(tx, present.snapshotId, byTemplate(name));
    });
    await rows.onChange(path);
  }

  async #fleetId(): Promise<string> {
    const { store } = this.needs;
    for (;;) {
      const [pair] = await store.get([FLEET_ID]);
      if (pair) return Buffer.from(pair.value).toString();
      await store.commit([[FLEET_ID, 0n]], [[FLEET_ID, Buffer.from(newId())]]);
    }
  }
}
