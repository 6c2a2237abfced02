// Loaded into a real node with --import. A resumed machine runs for DUTIES_DELAY_MS before the node
// goes on to its restore duties.
import { setTimeout } from "node:timers/promises";
import { wrapSteps } from "../support/wrap-steps.mjs";

await wrapSteps((name, run, original) => {
  if (name !== "resume restore") return original();
  const { runtime } = run.target;
  const { go } = Object.getPrototypeOf(runtime);
  runtime.go = (...args) =>
    go
      .apply(runtime, args)
      .then((started) => setTimeout(Number(process.env.DUTIES_DELAY_MS), started));
  return original().finally(() => delete runtime.go);
});
