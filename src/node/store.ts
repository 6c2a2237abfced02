// Opens a node's bucket and its link to etcd, and settles whose keys it has.
import { createHash, randomBytes } from "node:crypto";
import { existsSync } from "node:fs";
import { resolve } from "node:path";
import { PROJECTS, SENT_ROWS } from "../backups/backups.js";
import { SharedRows } from "../backups/shared-rows.js";
import { Bucket, FLEET, markValue } from "../bucket/bucket.js";
import { S3 } from "../bucket/s3.js";
import { StoreKey } from "../bucket/store-key.js";
import { BaristaError, invalid } from "../core/errors.js";
import { EXISTING_STATES } from "../core/states.js";
import { makeAuthority, makeIdentity } from "../egress/authority.js";
import { Etcd } from "../fleet/etcd.js";
import { RowSync } from "../fleet/row-sync.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { writeDurably } from "../host/files.js";
import type { Journal } from "../journal/journal.js";
import type { DataDir } from "./data-dir.js";
import { keyFileAt, secretKeyFile } from "./egress.js";
import { hasOffloaded, IN_FLEET, RECOVERING, STORE, type StoreOptions } from "./store-options.js";

export const PEER_IDENTITY = "peer-identity.pem";
const KEY_IN_ETCD = "store-key";
const START_TIMEOUT_MS = 5000;

export interface Store {
  url: string;
  bucket: Bucket;
  rows: SharedRows;
  fleet?: { etcd: Etcd; rowSync: RowSync };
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
  const text = keeper ? await agreeOnKey(keeper, ownKey) : (ownKey ?? newKey());
  if (ownKey && text !== ownKey)
    throw invalid(
      `${keyFile.path} is not the fleet's key. Move it away, and the node takes the fleet's.`,
    );

  const bucket = new Bucket(s3, new StoreKey(text), etcd ? FLEET : nodeId);
  const rows = new SharedRows(journal, await makeKeys(node, options));
  const fleet = etcd && { etcd, rowSync: new RowSync({ store: etcd, journal, bucket, rows }) };
  const store = { url: s3.url, bucket, rows, fleet };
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

async function agreeOnKey(etcd: Etcd, own: string | undefined): Promise<string> {
  await etcd.commit([[KEY_IN_ETCD, 0n]], [[KEY_IN_ETCD, Buffer.from(own ?? newKey())]]);
  const [pair] = await etcd.get([KEY_IN_ETCD]);
  return Buffer.from(pair?.value ?? []).toString();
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
  { bucket, url, rows }: Store,
  options: StoreOptions & { isFirstTime: boolean; keyPath: string; saveKey(): Promise<unknown> },
): Promise<void> {
  const { read } = journal;
  const marks = await bucket.marks(
    AbortSignal.timeout(options.isFirstTime ? 12 * START_TIMEOUT_MS : START_TIMEOUT_MS),
  );
  const { signal } = new AbortController();
  const [owner, print] = [markValue(marks.owner), bucket.key.nameOf("key")];
  if (marks.key && markValue(marks.key) !== print)
    throw invalid(
      `${url} was written under another key than ${options.keyPath}. Copy that file from the node that wrote it, or give --store-key-file.`,
    );
  const isNew = !owner || read.setting(STORE) !== url;
  if (isNew && hasOffloaded(read))
    throw invalid(
      `Some instances are only in ${read.setting(STORE)}, and ${url} does not have them. Give that bucket, with its content.`,
    );
  await options.saveKey();
  if (isNew) {
    await journal.commit((tx) => {
      for (const subject of tx.read.heads.subjects()) tx.heads.delete(subject);
      tx.putSetting(SENT_ROWS, "");
    });
  }
  if (!marks.key) await bucket.addMark("key", undefined, print, signal);

  const joins = isNew && !!owner && owner !== nodeId;
  if (
    joins &&
    EXISTING_STATES.some((state) => read.countInstances(state) > 0) &&
    !read.setting(RECOVERING)
  )
    throw invalid(
      `This node has instances, which depend on keys that those in ${url} would replace. Export them, and start with a new --data-dir.`,
    );
  if (joins && read.projects.secrets().length > 0 && !read.setting(RECOVERING))
    throw invalid(
      `This node has secrets under a key that the one in ${url} would replace. Remove them, or start with a new --data-dir.`,
    );
  if (owner === bucket.owner) return;
  if (owner && owner !== nodeId) {
    // It has been taken from this node, which says so at each upload.
    if (!options.isFirstTime && !options.storeTakeover) return;
    if (bucket.owner === FLEET)
      throw invalid(`${url} belongs to the lone node ${owner}. Start that node with --etcd first.`);
    if (owner === FLEET && !options.storeTakeover)
      throw invalid(
        `${url} belongs to a fleet. Add --etcd to join it or, once all of its nodes are stopped, --store-takeover to recover it here.`,
      );
    await journal.commit((tx) => tx.putSetting(RECOVERING, "yes"));
    const stored = (await bucket.lastHead(PROJECTS, signal))?.head.rows ?? {};
    for (const [path, value] of Object.entries(stored))
      if (rows.takes(path)) await rows.apply(path, value);
  }
  await bucket.addMark("owner", marks.owner, bucket.owner, signal);
}
