// Opens a node's bucket and its link to etcd, and settles whose keys it has.
import { createHash, randomBytes } from "node:crypto";
import { existsSync } from "node:fs";
import { resolve } from "node:path";
import { create } from "@bufbuild/protobuf";
import { PROJECTS, SENT_ROWS } from "../backups/backups.js";
import { FILE, SharedRows } from "../backups/shared-rows.js";
import { templateSubjects } from "../backups/templates.js";
import { Bucket, FLEET, markValue } from "../bucket/bucket.js";
import { S3 } from "../bucket/s3.js";
import { StoreKey } from "../bucket/store-key.js";
import { BaristaError, invalid } from "../core/errors.js";
import { ALL_STATES, EXISTING_STATES } from "../core/states.js";
import { makeAuthority, makeIdentity } from "../egress/authority.js";
import { Etcd } from "../fleet/etcd.js";
import { ROWS_VERSION, RowSync } from "../fleet/row-sync.js";
import { HeadSummarySchema } from "../gen/barista/journal/v1/bucket_pb.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { writeDurably } from "../host/files.js";
import type { Journal } from "../journal/journal.js";
import type { Queries } from "../journal/queries.js";
import { idOf, isOffloaded } from "../journal/records.js";
import type { DataDir } from "./data-dir.js";
import { keyFileAt, secretKeyFile } from "./egress.js";
import { hasOffloaded, IN_FLEET, RECOVERING, STORE, type StoreOptions } from "./store-options.js";

export const PEER_IDENTITY = "peer-identity.pem";
const KEY_IN_ETCD = "store-key";
/** The journal's setting for the bucket's owner mark, as the node last found it. */
const OWNER_MARK = "store_owner";
const START_TIMEOUT_MS = 5000;
const FIRST_TIMEOUT_MS = 12 * START_TIMEOUT_MS;

export interface Store {
  url: string;
  bucket: Bucket;
  rows: SharedRows;
  fleet?: { etcd: Etcd; rowSync: RowSync; checkStart(): Promise<void> };
  /** The node must then stop, because keys that have been revoked still work on it. */
  outOfDate: AbortSignal;
}

interface Node {
  nodeId: string;
  dataDir: DataDir;
  journal: Journal;
}

export async function openStore(
  node: Node,
  options: StoreOptions & { store: string },
): Promise<Store> {
  const { nodeId, dataDir, journal } = node;
  const s3 = new S3(options.store, process.env);
  const root = `barista/${createHash("sha256").update(s3.url).digest("hex").slice(0, 16)}/`;
  const etcd = options.etcd?.length
    ? new Etcd({ ...options, etcd: options.etcd }, root)
    : undefined;
  const isFirstTime =
    journal.read.setting(STORE) !== s3.url || (!!etcd && !journal.read.setting(IN_FLEET));
  const keyFile = keyFileAt(resolve(options.storeKeyFile ?? dataDir.file("store-key")));
  const ownKey = await keyFile.read();
  if (!ownKey && !isFirstTime)
    throw invalid(`${keyFile.path} is missing, and only it opens ${s3.url}. Put it back.`);
  const keeper = isFirstTime && !options.storeKeyFile ? etcd : undefined;
  const text = keeper ? await agreeOnKey(keeper, s3, ownKey) : (ownKey ?? newKey());
  if (ownKey && text !== ownKey)
    throw invalid(
      `${keyFile.path} is not the fleet's key. Move it away, and the node takes the fleet's.`,
    );

  const bucket = new Bucket(s3, new StoreKey(text), etcd ? FLEET : nodeId);
  const rows = new SharedRows(journal, await makeKeys(node, options));
  const outOfDate = new AbortController();
  let isChecked = false;
  const checkIsCurrent = async () => {
    const { owner } = await bucket.marks(AbortSignal.timeout(START_TIMEOUT_MS));
    try {
      checkNotOutOfDate(node, s3.url, owner);
      isChecked = true;
    } catch (error) {
      outOfDate.abort(error);
      throw error;
    }
  };
  const fleet = etcd && {
    etcd,
    rowSync: new RowSync({ store: etcd, journal, bucket, rows, checkIsCurrent }),
    checkStart: async () => (isChecked ? undefined : checkIsCurrent()),
  };
  if (fleet) fleet.etcd.beforeWrites = () => fleet.rowSync.checkMayWrite();
  const store = { url: s3.url, bucket, rows, fleet, outOfDate: outOfDate.signal };
  // A node that has used them before starts without them.
  const unlessAway = (error: unknown) => {
    const { reason } = BaristaError.from(error);
    if (isFirstTime || reason === ErrorReason.INVALID_SPEC) throw error;
  };
  const saveKey = async () => ownKey || writeDurably(keyFile.path, `${text}\n`);
  await claimBucket(node, store, { ...options, isFirstTime, keyPath: keyFile.path, saveKey }).catch(
    unlessAway,
  );
  await fleet?.rowSync.sync(AbortSignal.timeout(START_TIMEOUT_MS)).catch(unlessAway);
  await journal.commit((tx) => {
    tx.putSetting(STORE, s3.url);
    if (etcd) tx.putSetting(IN_FLEET, "yes");
  });
  return store;
}

const newKey = () => randomBytes(32).toString("hex");

/** Tells keys apart, and gives none away. */
const printOf = (key: StoreKey) => key.nameOf("key");

/** A key that does not open the bucket stays out of etcd, where it would keep out the one that does. */
async function agreeOnKey(etcd: Etcd, s3: S3, own: string | undefined): Promise<string> {
  const offered = own ?? newKey();
  const bucket = new Bucket(s3, new StoreKey(offered), FLEET);
  const { key: mark } = await bucket.marks(AbortSignal.timeout(FIRST_TIMEOUT_MS));
  if (!mark || markValue(mark) === printOf(bucket.key))
    await etcd.commit([[KEY_IN_ETCD, 0n]], [[KEY_IN_ETCD, Buffer.from(offered)]]);
  const [pair] = await etcd.get([KEY_IN_ETCD]);
  return pair ? Buffer.from(pair.value).toString() : offered;
}

/** Makes the keys that every node must have alike, and gives their paths. */
async function makeKeys(
  { nodeId, dataDir }: Node,
  options: StoreOptions,
): Promise<Record<string, string>> {
  await Promise.all([
    dataDir.secret("token"),
    dataDir.secret("gateway-key"),
    dataDir.secret("e2b-key", "e2b_"),
  ]);
  const certificates = {
    "egress-authority.pem": () => makeAuthority(`Barista node ${nodeId}`),
    [PEER_IDENTITY]: () => makeIdentity("Barista fleet"),
  };
  for (const [name, make] of Object.entries(certificates))
    if (!existsSync(dataDir.file(name))) await writeDurably(dataDir.file(name), await make());
  const names = ["token", "gateway-key", "e2b-key", ...Object.keys(certificates)];
  // One that is kept elsewhere on purpose is for the operator to copy.
  if (!options.secretKeyFile) {
    const file = secretKeyFile(dataDir, options);
    if (!(await file.read())) await file.make();
    names.push("secret-key");
  }
  return Object.fromEntries(names.map((name) => [name, dataDir.file(name)]));
}

async function claimBucket(
  { nodeId, journal }: Node,
  store: Store,
  options: StoreOptions & { isFirstTime: boolean; keyPath: string; saveKey(): Promise<unknown> },
): Promise<void> {
  const { read } = journal;
  const { bucket, url, rows, fleet } = store;
  const marks = await bucket.marks(
    AbortSignal.timeout(options.isFirstTime ? FIRST_TIMEOUT_MS : START_TIMEOUT_MS),
  );
  const { signal } = new AbortController();
  const [owner, print] = [markValue(marks.owner), printOf(bucket.key)];
  if (marks.key && markValue(marks.key) !== print)
    throw invalid(
      `${url} was written under another key than ${options.keyPath}. Copy that file from the node that wrote it, or give --store-key-file.`,
    );
  const isAnother = read.setting(STORE) !== url;
  if (isAnother && hasOffloaded(read))
    throw invalid(
      `Some instances are only in ${read.setting(STORE)}, and ${url} does not have them. Give that bucket, with its content.`,
    );
  if (fleet) checkNotOutOfDate({ nodeId, journal }, url, marks.owner);
  const joins = isAnother && !!owner && owner !== nodeId;
  const takesOver = !!owner && owner !== nodeId && owner !== bucket.owner;
  // It has been taken from this node, which says so at each upload.
  if (takesOver && !options.isFirstTime && !options.storeTakeover) return;
  const stored =
    joins || takesOver ? (await bucket.lastHead(PROJECTS, signal))?.head.rows : undefined;
  if (joins) checkMayJoin(read, store, stored);
  if (takesOver) checkMayTakeOver(read, store, owner, options);

  await options.saveKey();
  if (isAnother || !owner) await forgetUploads(journal, store);
  if (!marks.key) await bucket.addMark("key", undefined, print, signal);
  if (takesOver) {
    await journal.commit((tx) => {
      tx.putSetting(RECOVERING, "yes");
      tx.putSetting(SENT_ROWS, "");
    });
    // The other owner may have revoked a key that this node still has.
    if (stored && !joins)
      for (const path of rows.read().keys()) if (!stored[path]) await rows.apply(path, undefined);
  }
  // An etcd that has been emptied would take this node's new keys for the fleet's. One that has its rows
  // knows better than the bucket which keys have been revoked.
  const isInEtcd = joins && !!(await fleet?.etcd.get([ROWS_VERSION]))?.[0];
  for (const [path, value] of Object.entries(stored ?? {}))
    if (rows.takes(path) && (!isInEtcd || path.startsWith(FILE))) await rows.apply(path, value);
  const mark =
    owner === bucket.owner
      ? marks.owner
      : await bucket.addMark("owner", marks.owner, bucket.owner, signal);
  await journal.commit((tx) => tx.putSetting(OWNER_MARK, mark ?? ""));
}

/** Marks are numbered, so a later one means that another has had the bucket, unless this node has made it a fleet's. */
function checkNotOutOfDate(
  { nodeId, journal: { read } }: Omit<Node, "dataDir">,
  url: string,
  mark = "",
): void {
  const noted = read.setting(STORE) === url && read.setting(OWNER_MARK);
  if (!noted) return;
  const changes = Number.parseInt(mark, 10) - Number.parseInt(noted, 10);
  const ownChanges = Number(markValue(noted) === nodeId && markValue(mark) === FLEET);
  if (changes > ownChanges && markValue(mark) !== nodeId)
    throw invalid(
      `${url} has been taken over since this node last used it, so its instances and keys are out of date. Start with a new --data-dir.`,
    );
}

function checkMayJoin(
  read: Queries,
  { url, rows }: Store,
  stored: Record<string, Uint8Array> = {},
): void {
  if (read.setting(RECOVERING)) return;
  if (EXISTING_STATES.some((state) => read.countInstances(state) > 0))
    throw invalid(
      `This node has instances, which depend on keys that those in ${url} would replace. Export them, and start with a new --data-dir.`,
    );
  // A start that failed halfway has left some of the bucket's.
  const isOwnSecret = ([path, value]: [string, Uint8Array]) =>
    path.startsWith("secrets/") && !(stored[path] && Buffer.compare(stored[path], value) === 0);
  if ([...rows.read()].some(isOwnSecret))
    throw invalid(
      `This node has secrets under a key that the one in ${url} would replace. Remove them, or start with a new --data-dir.`,
    );
}

function checkMayTakeOver(
  read: Queries,
  { url, bucket }: Store,
  owner: string,
  { storeTakeover }: StoreOptions,
): void {
  if (bucket.owner === FLEET)
    throw invalid(`${url} belongs to the lone node ${owner}. Start that node with --etcd first.`);
  if (owner === FLEET && !storeTakeover)
    throw invalid(
      `${url} belongs to a fleet. Add --etcd to join it or, once all of its nodes are stopped, --store-takeover to recover it here.`,
    );
  if (read.setting(STORE) !== url) return;
  // Even the record of a destroyed instance would stand in the way of the bucket's head.
  const hasCopies = [...read.scanInstances(ALL_STATES)].some(({ hasLeft }) => !hasLeft);
  if (hasCopies || read.templates().length > 0)
    throw invalid(
      `This node has instances or templates from before ${url} was taken over, and they may have run or changed since. Start with a new --data-dir, and give this node's key as --store-key-file.`,
    );
}

/** For a bucket that has nothing of this node's. */
async function forgetUploads(journal: Journal, { url, bucket }: Store): Promise<void> {
  const { read } = journal;
  const [lost, kept] = [new Set<string>(), new Set<string>()];
  for (const record of read.scanInstances(EXISTING_STATES)) {
    if (!record.isOffloaded) continue;
    lost.add(`instance ${idOf(record)}`);
    kept.add(idOf(record));
  }
  for (const manifest of read.scanManifests()) {
    if (!isOffloaded(manifest)) continue;
    const { snapshotId, instanceId } = manifest.snapshot;
    if (read.isListed(snapshotId) && !lost.has(`instance ${instanceId}`))
      lost.add(`snapshot ${snapshotId}`);
    for (const name of read.templateNamesOf(snapshotId)) lost.add(`template ${name}`);
    for (const it of [instanceId, ...templateSubjects(read, bucket.key, snapshotId)]) kept.add(it);
  }
  await journal.commit((tx) => {
    for (const subject of tx.read.heads.subjects()) {
      // The bucket's content may yet be put back, and then only the head says where the files are.
      const head = kept.has(subject) && tx.read.heads.find(subject);
      const name = tx.read.heads.summary(subject)?.name;
      if (head) tx.heads.put(subject, create(HeadSummarySchema, { name }), head);
      else tx.heads.delete(subject);
    }
    tx.putSetting(SENT_ROWS, "");
  });
  if (lost.size > 0)
    await journal.degrade(
      "",
      `${url} has been emptied, and had the only copy of ${[...lost].join(", ")}. Put its content back, or remove them`,
    );
}
