// Who has each instance. Every change is a transaction on the revision of the instance's one key, and
// these two rules are all that keep memory from running twice:
//   - An owner writes that its instance is not free, and only then runs it.
//   - Another node takes an instance only while it is free, or at an operator's word.
import { equals, fromBinary, toBinary } from "@bufbuild/protobuf";
import { timestampMs } from "@bufbuild/protobuf/wkt";
import { LRUCache } from "lru-cache";
import { sortable } from "../bucket/bucket.js";
import type { StoreKey } from "../bucket/store-key.js";
import { BaristaError } from "../core/errors.js";
import { isUlid } from "../core/ids.js";
import { Turns } from "../core/turns.js";
import { type Ownership, OwnershipSchema } from "../gen/barista/fleet/v1/fleet_pb.js";
import {
  ErrorReason,
  type Instance,
  type InstanceSpec,
  InstanceState,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Scope } from "../journal/rows.js";
import { allIn, type Changes, type Conditions, type KeyValues, type Pair } from "./etcd.js";

export type Entry = Ownership & { instance: Instance & { spec: InstanceSpec } };

/** An entry as it was read. */
export interface Known {
  entry: Entry;
  revision: bigint;
}

export class NameTaken extends BaristaError {
  constructor(name: string, holder: string) {
    super(
      ErrorReason.INVALID_SPEC,
      `The name "${name}" belongs to ${holder}. Destroy it, or choose another name.`,
    );
  }
}

const keyOf = (id: string) => `instances/${id}`;
const nameKey = (project: string, name: string) => `names/${project}/${name}`;
/** Stays for ever for an instance that has had several owners, one of which may yet come back with it. */
const goneKey = (id: string) => `gone/${id}`;
export const noticeKey = (nodeId: string) => `notices/${nodeId}`;
const idIn = ({ value }: Pair) => Buffer.from(value).toString();
const idOf = ({ instance }: Entry) => instance.spec.instanceId;
const NOTHING = new Uint8Array();

export class Registry {
  /** The project of each instance that has been read lately. */
  readonly projects = new LRUCache<string, string>({ max: 50_000 });
  /** What this node last wrote, which saves a wake one round trip. */
  readonly #written = new LRUCache<string, Known>({ max: 4096 });
  readonly #turns = new Turns();

  constructor(
    private readonly store: KeyValues,
    private readonly key: Pick<StoreKey, "seal" | "open">,
  ) {}

  async read(id: string): Promise<Known | undefined> {
    const [pair] = await this.store.get([keyOf(id)]);
    return pair && this.#decode(pair);
  }

  async holderOf(project: string, name: string): Promise<string | undefined> {
    const [pair] = await this.store.get([nameKey(project, name.toLowerCase())]);
    return pair && idIn(pair);
  }

  async find({ project, seesAll }: Scope, idOrName: string): Promise<Known | undefined> {
    const id = isUlid(idOrName)
      ? idOrName.toUpperCase()
      : await this.holderOf(project, idOrName.slice(0, 64));
    const known = id ? await this.read(id) : undefined;
    return seesAll || known?.entry.instance.project === project ? known : undefined;
  }

  /** Up to `limit` entries, in the order of their ids. `last` is unset once there are no more. */
  async page({ project, seesAll }: Scope, after: string, limit: number) {
    const prefix = seesAll ? keyOf("") : `projects/${project}/`;
    const found = await this.store.range(prefix, limit, after && prefix + after);
    const pairs = seesAll ? found : await this.store.get(found.map((it) => keyOf(idIn(it))));
    const entries = pairs.flatMap((it) => (it ? this.#decode(it).entry : []));
    return { entries, last: found[limit - 1]?.key.slice(prefix.length) };
  }

  async *all(): AsyncIterable<Entry> {
    for await (const pair of allIn(this.store, keyOf(""))) yield this.#decode(pair).entry;
  }

  async ownedBy(nodeId: string): Promise<string[]> {
    const ids = [];
    for await (const pair of allIn(this.store, `owned/${nodeId}/`)) ids.push(idIn(pair));
    return ids;
  }

  /** How many instances a project has on other nodes. It stops counting once its total has reached `limit`. */
  async countElsewhere(project: string, nodeId: string, limit: number): Promise<number> {
    const prefix = `existing/${project}/`;
    const pairs = await this.store.range(prefix, limit);
    return pairs.filter(({ key }) => !key.startsWith(`${prefix}${nodeId}/`)).length;
  }

  /** Some free instances whose alarm or deadline has passed. */
  async overdue(nowMs: number): Promise<string[]> {
    const pairs = await this.store.range("due/", 100);
    return pairs.filter(({ key }) => key < `due/${sortable(nowMs)}`).map(idIn);
  }

  /**
   * Writes what the owner says of its instance, or throws EPOCH_REVOKED. `describe` is asked just before each
   * try. With `always`, an unchanged entry is written too, so that no earlier write can still arrive.
   */
  publish(id: string, describe: () => Entry | undefined, always = false): Promise<void> {
    return this.#turns.take(id, async () => {
      let known = this.#written.get(id);
      this.#written.delete(id);
      // Only a write would show that what was written last is out of date.
      const now = describe();
      if (!always && known && now && equals(OwnershipSchema, known.entry, now)) known = undefined;
      known ??= await this.read(id);
      for (;;) {
        const entry = describe();
        if (!entry) throw revoked(id);
        const [ours, theirs] = [entry.instance, known?.entry.instance];
        // An earlier epoch in etcd means that etcd has been restored from a backup.
        const isOurs =
          !theirs ||
          theirs.executionEpoch < ours.executionEpoch ||
          (theirs.executionEpoch === ours.executionEpoch && theirs.nodeId === ours.nodeId);
        if (!isOurs || (theirs && theirs.project !== ours.project)) throw revoked(id);
        const isSame = known && !always && equals(OwnershipSchema, known.entry, entry);
        const revision = isSame ? known?.revision : await this.#replace(known, entry);
        if (revision) return void this.#written.set(id, { entry, revision });

        const [pair, gone] = await this.store.get([keyOf(id), goneKey(id)]);
        if (gone && !pair) throw revoked(id);
        const name = nameIn(entry);
        const holder = name && (await this.holderOf(ours.project, name));
        if (holder && holder !== id) throw new NameTaken(name, holder);
        known = pair && this.#decode(pair);
      }
    });
  }

  /** Gives the instance to a node. It gives false if the entry has changed since it was read. */
  async transfer(
    known: Known,
    nodeId: string,
    by: "its freedom" | "its owner" | "an operator" | "a destroy",
  ): Promise<boolean> {
    const { entry } = known;
    if (by === "its freedom" && !entry.isFree)
      throw new Error("Invariant broken: an instance that is not free is taken.");
    const instance = {
      ...entry.instance,
      nodeId,
      executionEpoch: entry.instance.executionEpoch + 1n,
    };
    const notices: Changes = [...new Set([nodeId, entry.instance.nodeId])].map((it) => [
      noticeKey(it),
      NOTHING,
    ]);
    this.#written.delete(idOf(entry));
    // Whoever may destroy an instance may not therefore run it, so it stays held.
    const isFree = by !== "a destroy";
    return !!(await this.#replace(known, { ...entry, instance, isFree }, notices));
  }

  /** Forgets a destroyed instance. */
  async remove({ entry, revision }: Known): Promise<void> {
    const id = idOf(entry);
    const changes: Changes = [keyOf(id), ...indexKeysOf(entry)].map((key) => [key]);
    if (entry.instance.executionEpoch > 0n) changes.push([goneKey(id), NOTHING]);
    this.#written.delete(id);
    await this.store.commit([[keyOf(id), revision]], changes);
  }

  #replace(
    known: Known | undefined,
    entry: Entry,
    more: Changes = [],
  ): Promise<bigint | undefined> {
    const id = idOf(entry);
    const [before, after] = [known ? indexKeysOf(known.entry) : [], indexKeysOf(entry)];
    const added = after.filter((key) => !before.includes(key));
    const conditions: Conditions = [[keyOf(id), known?.revision ?? 0n]];
    for (const key of [
      ...added.filter((it) => it.startsWith("names/")),
      ...(known ? [] : [goneKey(id)]),
    ])
      conditions.push([key, 0n]);
    return this.store.commit(conditions, [
      [keyOf(id), this.key.seal(keyOf(id), toBinary(OwnershipSchema, entry))],
      ...added.map((key): Changes[number] => [key, Buffer.from(id)]),
      ...before.filter((key) => !after.includes(key)).map((key): Changes[number] => [key]),
      ...more,
    ]);
  }

  #decode({ key, value, revision }: Pair): Known {
    const entry = fromBinary(OwnershipSchema, this.key.open(key, value)) as Entry;
    this.projects.set(idOf(entry), entry.instance.project);
    return { entry, revision };
  }
}

const nameIn = ({ instance }: Entry) =>
  instance.state === InstanceState.DESTROYED ? "" : (instance.policy?.name ?? "");

/** The further keys by which an entry is found. The value of each is its id. */
function indexKeysOf(entry: Entry): string[] {
  const { project, nodeId, state, wakeAt, policy, spec } = entry.instance;
  const [id, name] = [idOf(entry), nameIn(entry)];
  const dueMs = Math.min(
    ...[wakeAt, policy?.deadline].map((it) => (it ? timestampMs(it) : Infinity)),
  );
  const exists = state !== InstanceState.DESTROYED;
  const isDue = entry.isFree && dueMs < Infinity && spec.mounts.length === 0;
  return [
    `projects/${project}/${id}`,
    `owned/${nodeId}/${exists ? "existing" : "destroyed"}/${id}`,
    ...(exists ? [`existing/${project}/${nodeId}/${id}`] : []),
    ...(name ? [nameKey(project, name)] : []),
    ...(isDue ? [`due/${sortable(dueMs)}/${id}`] : []),
  ];
}

export function revoked(id: string): BaristaError {
  return new BaristaError(
    ErrorReason.EPOCH_REVOKED,
    `Another node has taken the instance ${id}. Try again, which will reach that node.`,
  );
}
