import { toBinary } from "@bufbuild/protobuf";
import { CapsuleContentSchema, SecretRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import type { Secret } from "../gen/barista/node/v1alpha1/network_pb.js";
import { CapsuleSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  type Key,
  KeySchema,
  type Quota,
  QuotaSchema,
} from "../gen/barista/node/v1alpha1/projects_pb.js";
import { type Volume, VolumeSchema } from "../gen/barista/node/v1alpha1/volumes_pb.js";
import {
  type Consumption,
  type ImageClaim,
  type StoredSecret,
  versionSetting,
} from "./project-queries.js";
import type { CapsuleRecord } from "./records.js";
import type { Write } from "./writer.js";

const SHARED_TABLES: Record<string, string[]> = {
  secrets: ["project", "name"],
  keys: ["project", "name", "hash"],
  quotas: ["project"],
};

/** A transaction's changes to what projects have besides their instances. */
export class ProjectWrites {
  constructor(private readonly writes: Write[]) {}

  putSecret(record: StoredSecret): void {
    const { project, name } = record.secret;
    const bytes = toBinary(SecretRecordSchema, record);
    this.writes.push(["REPLACE INTO secrets VALUES (?, ?, ?)", project, name, bytes]);
  }

  deleteSecret({ project, name }: Secret): void {
    this.writes.push(["DELETE FROM secrets WHERE project = ? AND name = ?", project, name]);
  }

  addKey(key: Key, hash: string): void {
    const bytes = toBinary(KeySchema, key);
    this.writes.push(["INSERT INTO keys VALUES (?, ?, ?, ?)", key.project, key.name, hash, bytes]);
  }

  deleteKey({ project, name }: Key): void {
    this.writes.push(["DELETE FROM keys WHERE project = ? AND name = ?", project, name]);
  }

  addVolume(volume: Volume): void {
    const bytes = toBinary(VolumeSchema, volume);
    this.writes.push(["INSERT INTO volumes VALUES (?, ?, ?)", volume.project, volume.name, bytes]);
  }

  deleteVolume({ project, name }: Volume): void {
    this.writes.push(["DELETE FROM volumes WHERE project = ? AND name = ?", project, name]);
    this.writes.push(["DELETE FROM settings WHERE name = ?", versionSetting(project, name)]);
  }

  /** Notes that the volume's files may have changed. */
  putVolumeVersion(project: string, name: string, version: string): void {
    this.writes.push([
      "REPLACE INTO settings VALUES (?, ?)",
      versionSetting(project, name),
      version,
    ]);
  }

  putCapsule({ capsule, content }: CapsuleRecord): void {
    const bytes = [toBinary(CapsuleSchema, capsule), toBinary(CapsuleContentSchema, content)];
    this.writes.push([
      "REPLACE INTO capsules VALUES (?, ?, ?, ?)",
      capsule.project,
      capsule.capsuleId,
      ...bytes,
    ]);
  }

  deleteCapsule({ capsule: { project, capsuleId } }: CapsuleRecord): void {
    this.writes.push(["DELETE FROM capsules WHERE project = ? AND name = ?", project, capsuleId]);
  }

  putQuota(project: string, quota: Quota): void {
    this.writes.push(["REPLACE INTO quotas VALUES (?, ?)", project, toBinary(QuotaSchema, quota)]);
  }

  /** Stores or deletes one of `sharedRows`. It passes over the kinds that only a later release knows. */
  setSharedRow(path: string, record: Uint8Array | undefined): void {
    const [table = "", ...values] = path.split("/");
    const columns = SHARED_TABLES[table];
    if (!columns) return;
    this.writes.push(
      record
        ? [`REPLACE INTO ${table} VALUES (${columns.map(() => "?")}, ?)`, ...values, record]
        : [
            `DELETE FROM ${table} WHERE ${columns.map((it) => `${it} = ?`).join(" AND ")}`,
            ...values,
          ],
    );
  }

  claimImage({ project, digest, sizeBytes }: ImageClaim): void {
    this.writes.push(["REPLACE INTO image_claims VALUES (?, ?, ?)", project, digest, sizeBytes]);
  }

  unclaimImage({ project, digest }: Omit<ImageClaim, "sizeBytes">): void {
    for (const table of ["image_claims", "build_cache"])
      this.writes.push([`DELETE FROM ${table} WHERE project = ? AND digest = ?`, project, digest]);
  }

  cacheStep(project: string, key: string, digest: string): void {
    this.writes.push(["REPLACE INTO build_cache VALUES (?, ?, ?)", project, key, digest]);
  }

  addConsumption(day: number, used: Consumption, cpuReading: number): void {
    this.writes.push([
      `INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
       cpu_seconds = cpu_seconds + excluded.cpu_seconds, cpu_reading = excluded.cpu_reading,
       memory_mib_seconds = memory_mib_seconds + excluded.memory_mib_seconds`,
      used.instanceId,
      day,
      used.project,
      JSON.stringify(used.labels),
      used.cpuSeconds,
      used.memoryMibSeconds,
      cpuReading,
    ]);
  }

  forgetConsumption(beforeDay: number): void {
    this.writes.push(["DELETE FROM usage WHERE day < ?", beforeDay]);
  }
}
