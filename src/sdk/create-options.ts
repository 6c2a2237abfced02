import { createHash } from "node:crypto";
import { ulid } from "ulid";
import type { Connection } from "../client/connection.js";
import type { OperationOptions } from "../client/operations.js";
import type { EgressMode, TtlAction } from "../gen/barista/node/v1alpha1/node_pb.js";
import { argvOf, type CommandLine } from "./commands/command-line.js";
import { type NetworkOptions, networkPolicy } from "./network.js";
import type { PolicyOptions } from "./policy.js";
import { instancePolicy } from "./policy.js";
import { resourcesOf, type SizeOptions } from "./sizes.js";
import { type MountOptions, mountsOf } from "./volumes.js";
import { wholeBigInt, wholeNumber } from "./whole-number.js";

/** What is left out comes from the image, or else from the node's defaults. */
export interface CreateOptions
  extends OperationOptions,
    PolicyOptions,
    NetworkOptions,
    SizeOptions {
  /** The image's `sha256:` digest. By default a pull looks it up. */
  digest?: string;
  /** A ULID. The default is a new one. */
  instanceId?: string;
  labels?: Record<string, string>;
  /** The default is the first runtime that can serve the request. */
  runtime?: string;
  requireHardwareIsolation?: boolean;
  /** Replaces the image's CMD. */
  command?: CommandLine;
  /** Replaces the image's ENTRYPOINT. The image's CMD is then not used either. */
  entrypoint?: string[];
  /** The instance runs on when its command has ended, and needs none at all. The default is false. */
  staysUp?: boolean;
  env?: Record<string, string>;
  workdir?: string;
  /** USER or USER:GROUP, by name or number. */
  user?: string;
  /** Volumes, and folders of the node's host. */
  mounts?: MountOptions[];
  /** The instance is ready while this exits 0. Without it, a running instance is ready. */
  readyCmd?: CommandLine;
  /** Runs before the memory is saved. */
  preSnapshotCmd?: CommandLine;
  /** Runs after each resume, checkpoint and fork. */
  postRestoreCmd?: CommandLine;
  /** How long each of those two may take. The default is 30 s. */
  preSnapshotTimeoutMs?: number;
  postRestoreTimeoutMs?: number;
  /** What happens when the workload declares itself idle. The default is nothing. */
  idleAction?: TtlAction;
  /** Sends its TCP through the node's egress proxy, which records it. Rules by name and secrets imply this. */
  mediatedEgress?: EgressMode;
}

/** A CreateInstanceRequest without its image. */
export function createRequest(connection: Connection, options: CreateOptions) {
  return {
    spec: instanceSpec(connection, options),
    // The node copies the TTL from the spec into the policy.
    policy: instancePolicy({ ...options, ttlSeconds: undefined, ttlAction: undefined }),
    requireHardwareIsolation: options.requireHardwareIsolation,
  };
}

function instanceSpec(connection: Connection, options: CreateOptions) {
  const { mediatedEgress: mode } = options;
  return {
    instanceId: options.instanceId ?? newInstanceId(connection, options.idempotencyKey),
    labels: options.labels,
    runtime: options.runtime,
    resources: resourcesOf(options),
    mounts: mountsOf(options.mounts),
    process: {
      startCmd: options.entrypoint,
      args: argvOf(options.command),
      readyCmd: argvOf(options.readyCmd),
      env: options.env,
      workdir: options.workdir,
      user: options.user,
      staysUp: options.staysUp,
    },
    hooks: {
      preSnapshotCmd: argvOf(options.preSnapshotCmd),
      postRestoreCmd: argvOf(options.postRestoreCmd),
      preSnapshotTimeoutMs: wholeNumber("preSnapshotTimeoutMs", options.preSnapshotTimeoutMs),
      postRestoreTimeoutMs: wholeNumber("postRestoreTimeoutMs", options.postRestoreTimeoutMs),
    },
    ttlSeconds: wholeBigInt("ttlSeconds", options.ttlSeconds),
    ttlAction: options.ttlAction,
    idleAction: options.idleAction,
    egress: mode === undefined ? undefined : { mediated: true, mode },
    network: networkPolicy(options),
  };
}

/** A repeated call must ask for the same instance, so a caller's key decides the id. */
export function newInstanceId({ idSalt }: Connection, idempotencyKey: string | undefined): string {
  if (!idempotencyKey) return ulid();
  // Hex digits are all in the alphabet of ULIDs, whose first digit is at most 7.
  return `0${createHash("sha256")
    .update(idSalt + idempotencyKey)
    .digest("hex")
    .slice(0, 25)
    .toUpperCase()}`;
}
