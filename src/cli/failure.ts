import { Code } from "@connectrpc/connect";
import { CommanderError } from "commander";
import { BaristaError } from "../core/errors.js";
import { printable } from "../core/printable.js";
import { ErrorReason, ErrorReasonSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import { enumName } from "./json.js";

const EXIT_USAGE = 2;
const EXIT_CODES: Partial<Record<ErrorReason, number>> = {
  [ErrorReason.CAPABILITY_MISSING]: 3,
  [ErrorReason.FORK_MODE_UNAVAILABLE]: 3,
  [ErrorReason.CONCURRENT_OPERATION]: 4,
  [ErrorReason.SUBSTRATE_UNAVAILABLE]: 5,
  [ErrorReason.INVALID_SPEC]: 6,
  [ErrorReason.TEMPLATE_NOT_FOUND]: 6,
};

/** A command line that is wrong in a way that the parser cannot see. */
export class UsageError extends Error {}

/** What a failure concerns, when a verb acts on several things. */
export interface Subject {
  name?: string;
  instanceId?: string;
}

/** Says on stderr what went wrong, and returns the exit code for it. */
export function reportFailure(caught: unknown, json: boolean, subject: Subject = {}): number {
  // The parser has printed its own message, or the help that was asked for.
  if (caught instanceof CommanderError) return caught.exitCode && EXIT_USAGE;
  if (caught instanceof UsageError) {
    process.stderr.write(`error: ${caught.message}\n`);
    return EXIT_USAGE;
  }
  const { message, reason, code } = BaristaError.from(caught);
  const refusal = { error: message, reason: enumName(ErrorReasonSchema, reason), code: Code[code] };
  const line = json
    ? JSON.stringify({ ...refusal, instance_id: subject.instanceId })
    : printable(`error: ${subject.name ? `${subject.name}: ` : ""}${message}`);
  process.stderr.write(`${line}\n`);
  return EXIT_CODES[reason] ?? 1;
}
