import { createHash } from "node:crypto";
import { ulid } from "ulid";
import { invalid } from "../core/errors.js";
import { argvOf, type CommandLine } from "./command-line.js";
import type { OperationOptions } from "./operations.js";

/** What is left out comes from the image, or else from the node's defaults. */
export interface CreateOptions extends OperationOptions {
  /** The image's `sha256:` digest. The default is to learn it with a pull. */
  digest?: string;
  /** A ULID. The default is a new one. */
  instanceId?: string;
  /** A name that serves wherever the id does. */
  name?: string;
  labels?: Record<string, string>;
  /** The default is the first runtime that can serve the request. */
  runtime?: string;
  requireHardwareIsolation?: boolean;
  /** In place of the image's CMD. */
  command?: CommandLine;
  /** In place of the image's ENTRYPOINT. The image's CMD is then not used either. */
  entrypoint?: string[];
  env?: Record<string, string>;
  workdir?: string;
  /** USER or USER:GROUP, by name or number. */
  user?: string;
  vcpu?: number;
  memMib?: number;
  diskMib?: number;
  /** The instance is ready while this exits 0. Without it, a running instance is ready. */
  readyCmd?: CommandLine;
  /** Runs before the memory is saved. */
  preSnapshotCmd?: CommandLine;
  /** Runs whenever the workload goes on after its memory was saved. */
  postRestoreCmd?: CommandLine;
  /** TCP ports on the host's loopback that the instance reaches as `host.barista.internal`. */
  allowHostPorts?: number[];
}

/** The fields of an InstanceSpec, apart from its template. */
export function instanceSpec(options: CreateOptions) {
  return {
    instanceId: options.instanceId ?? newInstanceId(options.idempotencyKey),
    labels: options.labels,
    runtime: options.runtime,
    resources: {
      vcpu: wholeNumber("vcpu", options.vcpu),
      memMib: BigInt(wholeNumber("memMib", options.memMib)),
      diskMib: BigInt(wholeNumber("diskMib", options.diskMib)),
    },
    process: {
      startCmd: options.entrypoint,
      args: argvOf(options.command),
      readyCmd: argvOf(options.readyCmd),
      env: options.env,
      workdir: options.workdir,
      user: options.user,
    },
    hooks: {
      preSnapshotCmd: argvOf(options.preSnapshotCmd),
      postRestoreCmd: argvOf(options.postRestoreCmd),
    },
    network: { allowHostPorts: options.allowHostPorts },
  };
}

/** A repeated call must ask for the same instance, so a caller's key decides the id. */
function newInstanceId(idempotencyKey: string | undefined): string {
  if (!idempotencyKey) return ulid();
  // Hex digits are all in the alphabet of ULIDs, whose first digit is at most 7.
  return `0${createHash("sha256").update(idempotencyKey).digest("hex").slice(0, 25).toUpperCase()}`;
}

function wholeNumber(name: string, value = 0): number {
  if (Number.isInteger(value) && value >= 0 && value < 2 ** 32) return value;
  throw invalid(`${name} is ${value}. Give a whole number, or leave it out for the default.`);
}
