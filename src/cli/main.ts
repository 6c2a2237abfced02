#!/usr/bin/env -S node --
// Without the "--", Node.js would take a verb's --env-file as its own.
import { allowHeapTuning } from "../core/bulk-heap.js";
import { reportFailure } from "./failure.js";
import { createProgram } from "./program.js";

allowHeapTuning();
const { program, flags } = createProgram();

// A reader that goes away, as `head` does, must not crash a verb or cut its clean-up short.
process.stdout.on("error", () => {});
process.stderr.on("error", () => {});

try {
  await program.parseAsync();
} catch (caught) {
  process.exitCode = reportFailure(caught, flags.json);
}
