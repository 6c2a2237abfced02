// How the agent reports a failure, or passes over one.
import { readFileSync } from "node:fs";
import type { Code } from "@connectrpc/connect";
import { BaristaError, messageOf } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";

export function statusError(code: Code, message: string): BaristaError {
  return new BaristaError(ErrorReason.UNSPECIFIED, message, { code });
}

/**
 * Does work whose failure is logged and must not end the session. For example, an instance whose
 * disk is full must still boot, so that it can be cleaned up.
 */
export function attempt<T>(what: string, work: () => T): T | undefined {
  try {
    return work();
  } catch (error) {
    console.error(`Cannot ${what}: ${messageOf(error)}`);
    return undefined;
  }
}

/** For work that is expected to fail at times, such as a look at a process that may have ended. */
export function orNothing<T>(work: () => T): T | undefined {
  try {
    return work();
  } catch {
    return undefined;
  }
}

export function succeeds(work: () => void): boolean {
  try {
    work();
    return true;
  } catch {
    return false;
  }
}

export function readOrEmpty(path: string): string {
  return orNothing(() => readFileSync(path, "utf8")) ?? "";
}
