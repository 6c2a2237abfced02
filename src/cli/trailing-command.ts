import type { Command } from "commander";
import { UsageError } from "./failure.js";

/**
 * The command among the words that follow a verb's IMAGE or INSTANCE. The verb's own options may
 * still come first, and are applied to it. From `--` or the command's first word on, nothing is
 * read as an option: in `exec box grep -i x`, the `-i` is grep's.
 */
export function trailingCommand(verb: Command, words: string[]): string[] {
  const { operands, unknown } = verb.parseOptions(words);
  if (unknown[0] === "--help" || unknown[0] === "-h") verb.help();
  if (unknown.length === 0) return operands;
  throw new UsageError(
    `unknown option '${unknown[0]}'. If it is for the command, put -- before it.`,
  );
}
