// Loaded into a real node with --import. If the file that KILL_SWITCH names holds a moment, such as
// "after pause save", the node kills itself then. "After" comes before the step is journaled.
import { existsSync, readFileSync, rmSync } from "node:fs";
import { isMainThread } from "node:worker_threads";

function dieIfAsked(moment) {
  const path = process.env.KILL_SWITCH;
  if (!existsSync(path) || readFileSync(path, "utf8") !== moment) return;
  rmSync(path);
  process.kill(process.pid, "SIGKILL");
}

if (isMainThread) {
  const { allVerbs } = await import("../../dist/chunks/verbs.js");
  for (const verb of allVerbs) {
    verb.steps = verb.steps.map((step) => ({
      ...step,
      async run(run) {
        dieIfAsked(`before ${verb.kind} ${step.name}`);
        await step.run(run);
        dieIfAsked(`after ${verb.kind} ${step.name}`);
      },
    }));
  }
}
