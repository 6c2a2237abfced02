import { create, fromBinary } from "@bufbuild/protobuf";
import { required } from "../core/required.js";
import {
  CapsuleContentSchema,
  type SecretRecord,
  SecretRecordSchema,
} from "../gen/barista/journal/v1/journal_pb.js";
import type { Secret } from "../gen/barista/node/v1alpha1/network_pb.js";
import { CapsuleSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  type Key,
  KeySchema,
  type Quota,
  QuotaSchema,
} from "../gen/barista/node/v1alpha1/projects_pb.js";
import { type Volume, VolumeSchema } from "../gen/barista/node/v1alpha1/volumes_pb.js";
import type { CapsuleRecord, StoredCapsule } from "./records.js";
import { byName, type Rows } from "./rows.js";

export type StoredSecret = SecretRecord & { secret: Secret };

/** A project may use an image, which is stored once for all, only if it has fetched it itself. */
export interface ImageClaim {
  project: string;
  digest: string;
  sizeBytes: number;
}

/** What one instance has used. */
export interface Consumption {
  instanceId: string;
  project: string;
  labels: Record<string, string>;
  cpuSeconds: number;
  memoryMibSeconds: number;
}

const decodeKey = (bytes: Uint8Array) => fromBinary(KeySchema, bytes);
const decodeCapsule = (bytes: Uint8Array) => fromBinary(CapsuleSchema, bytes) as StoredCapsule;
const decodeVolume = (bytes: Uint8Array) => fromBinary(VolumeSchema, bytes);

function decodeSecret(bytes: Uint8Array): StoredSecret {
  const record = fromBinary(SecretRecordSchema, bytes);
  return { ...record, secret: required(record.secret, "a secret's name") };
}

export const versionSetting = (project: string, volume: string) => `volume ${project}/${volume}`;

/** Reads what projects have besides their instances. */
export class ProjectQueries {
  constructor(private readonly rows: Rows) {}

  findSecret(name: string): StoredSecret | undefined {
    const rows = `${byName("secrets")} WHERE project = :project AND name = ?`;
    return this.rows.one(decodeSecret, rows, name);
  }

  secrets(): StoredSecret[] {
    return this.rows.list(decodeSecret, `${byName("secrets")} ORDER BY project, name`);
  }

  findKey(name: string): Key | undefined {
    return this.rows.one(
      decodeKey,
      `${byName("keys")} WHERE project = :project AND name = ?`,
      name,
    );
  }

  keyWithHash(hash: string): Key | undefined {
    return this.rows.one(decodeKey, `${byName("keys")} WHERE hash = ?`, hash);
  }

  keys(): Key[] {
    return this.rows.list(decodeKey, `${byName("keys")} ORDER BY project, name`);
  }

  findVolume(name: string): Volume | undefined {
    const rows = `${byName("volumes")} WHERE project = :project AND name = ?`;
    return this.rows.one(decodeVolume, rows, name);
  }

  /** It changes whenever an instance that writes the volume comes to rest or ends. */
  volumeVersion(project: string, name: string): string {
    const sql = "SELECT value FROM settings WHERE name = ?";
    return this.rows.column<string>(sql, versionSetting(project, name))[0] ?? "";
  }

  findCapsule(capsuleId: string): CapsuleRecord | undefined {
    const own = "WHERE project = :project AND name = ?";
    const capsule = this.rows.one(decodeCapsule, `${byName("capsules")} ${own}`, capsuleId);
    const [content] = this.rows.column<Uint8Array>(
      `SELECT content FROM capsules ${own}`,
      capsuleId,
    );
    return (
      capsule &&
      content &&
      ({ capsule, content: fromBinary(CapsuleContentSchema, content) } as CapsuleRecord)
    );
  }

  /** It leaves their content unread, which their makers may have made very large. */
  capsules(): StoredCapsule[] {
    return this.rows.list(decodeCapsule, `${byName("capsules")} ORDER BY project, name`);
  }

  volumes(): Volume[] {
    return this.rows.list(decodeVolume, `${byName("volumes")} ORDER BY project, name`);
  }

  /** The stored secrets, keys and quotas, each under its table's name and the columns before its record. */
  sharedRows(): { path: string; record: Uint8Array }[] {
    return this.rows.all(`SELECT 'secrets/' || project || '/' || name AS path, record FROM secrets
      UNION ALL SELECT 'keys/' || project || '/' || name || '/' || hash, record FROM keys
      UNION ALL SELECT 'quotas/' || project, record FROM quotas`);
  }

  quota(): Quota {
    const [bytes] = this.rows.column<Buffer>("SELECT record FROM quotas WHERE project = :project");
    return bytes ? fromBinary(QuotaSchema, bytes) : create(QuotaSchema);
  }

  imageClaims(): ImageClaim[] {
    return this.rows.all("SELECT project, digest, size_bytes AS sizeBytes FROM image_claims");
  }

  hasImage(digest: string): boolean {
    const sql = "SELECT 1 FROM image_claims WHERE project = :project AND digest = ?";
    return this.rows.column(sql, digest).length > 0;
  }

  /** The digest of the image that a build's step has given. */
  cachedStep(key: string): string | undefined {
    const sql = "SELECT digest FROM build_cache WHERE project = :project AND key = ?";
    return this.rows.column<string>(sql, key)[0];
  }

  /** Days are counted from the epoch. */
  consumption(fromDay: number): Consumption[] {
    const sql = `SELECT instance_id AS instanceId, project, labels, sum(cpu_seconds) AS cpuSeconds,
      sum(memory_mib_seconds) AS memoryMibSeconds FROM usage WHERE day >= ? GROUP BY instance_id, labels`;
    const rows = this.rows.all<Omit<Consumption, "labels"> & { labels: string }>(sql, fromDay);
    return rows.map((row) => ({ ...row, labels: JSON.parse(row.labels) }));
  }

  /** The projects in which an instance of this id has run. */
  usersOf(instanceId: string): string[] {
    return this.rows.column("SELECT DISTINCT project FROM usage WHERE instance_id = ?", instanceId);
  }

  cpuSecondsOf(instanceId: string): number {
    const sql = "SELECT total(cpu_seconds) FROM usage WHERE instance_id = ?";
    return this.rows.column<number>(sql, instanceId)[0] ?? 0;
  }

  /** What the counter of the instance's sandbox stood at when its time was last stored. */
  cpuReadingOf(instanceId: string): number {
    const sql = "SELECT cpu_reading FROM usage WHERE instance_id = ? ORDER BY day DESC LIMIT 1";
    return this.rows.column<number>(sql, instanceId)[0] ?? 0;
  }
}
