// The program that launch.ts runs in private namespaces. It reports on stdout and fails on stderr.

import { messageOf } from "../core/errors.js";
import { run } from "../host/programs.js";
import type { Say } from "../setup/report.js";
import { conversation } from "./conversation.js";
import { CleanUpError } from "./temporary-node.js";
import { trial } from "./trial.js";

const TASKS = { demo: conversation, trial };

export type TaskName = keyof typeof TASKS;

const interrupted = new AbortController();
const interrupt = () => interrupted.abort();
process.stdin.on("close", interrupt).resume();
process.on("SIGTERM", interrupt);
process.stdout.on("error", interrupt);
process.stderr.on("error", interrupt);

/** An interruption takes effect at the next line, so that no operation is left half done. */
const say: Say = (line) => {
  interrupted.signal.throwIfAborted();
  process.stdout.write(`${line}\n`);
};

try {
  await run("ip", ["link", "set", "lo", "up"]);
  await TASKS[process.argv[2] as TaskName](say, interrupted.signal);
} catch (caught) {
  // Being interrupted is no failure, but being unable to clean up afterwards is.
  if (!interrupted.signal.aborted || caught instanceof CleanUpError) {
    process.stderr.write(messageOf(caught));
    process.exitCode = 1;
  }
}
process.stdin.destroy();
