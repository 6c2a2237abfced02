// The options of InstanceHandle's own methods.

import type { CallOptions } from "../client/connection.js";
import type { OperationOptions } from "../client/operations.js";
import { timeoutField } from "../client/operations.js";
import type { NetworkChangeOptions } from "./network.js";
import type { PolicyOptions, PortChangeOptions } from "./policy.js";
import type { SizeOptions } from "./sizes.js";

export interface StopOptions extends OperationOptions {
  /** The time between the image's stop signal and the kill. The default is 10 s, and 0 kills at once. */
  graceSeconds?: number;
}

export interface PauseOptions extends OperationOptions {
  /** Fails instead of keeping only the disk. The default is false. */
  requireMemory?: boolean;
  /** Discards the memory, so that the resume is a cold boot. The default is false. */
  diskOnly?: boolean;
  /** How long to keep the frozen sandbox, for a faster wake. The default is the instance's setting. */
  standbySeconds?: number;
}

export interface RollbackOptions extends OperationOptions {
  /** Fails instead of cold booting from the disk. The default is false. */
  requireMemory?: boolean;
}

export interface ResumeOptions extends RollbackOptions {
  /** Rolls a paused or stopped instance back to this snapshot. The default is to resume its pause. */
  snapshot?: string;
}

export interface SnapshotOptions extends OperationOptions {
  /** Unique within the instance: up to 63 of a-z, 0-9 and inner dashes. The default is none. */
  name?: string;
}

export interface DestroyOptions extends OperationOptions {
  /** Leaves its snapshots on the node. The default is false. */
  keepSnapshots?: boolean;
}

export interface LogOptions extends CallOptions {
  /** Waits for new output, also across pauses, until the instance stops. The default is false. */
  follow?: boolean;
}

export interface UpdateOptions
  extends PolicyOptions,
    PortChangeOptions,
    NetworkChangeOptions,
    SizeOptions,
    OperationOptions {
  /** Added to the instance's, or replacing those with the same key. */
  labels?: Record<string, string>;
  removeLabels?: string[];
  /** Likewise, for new commands and for the workload's next boot. */
  env?: Record<string, string>;
}

export interface ReadyOptions extends CallOptions {
  /** How long to wait for the instance to be ready. The default is 300 s. */
  readyTimeoutMs?: number;
}

export function readyTimeoutOf({ readyTimeoutMs }: ReadyOptions): number | undefined {
  // The node would take 0 for its default.
  return readyTimeoutMs === undefined ? undefined : Math.max(1, timeoutField(readyTimeoutMs));
}
