import { constants } from "node:os";

/** The exit code by which a shell tells that a signal ended a program. */
export function exitCodeFor(signal: NodeJS.Signals): number {
  return 128 + constants.signals[signal];
}
