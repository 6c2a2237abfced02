// For the modules that are loaded into a real node with --import.
import { isMainThread } from "node:worker_threads";

/** Has the node run `around(name, run, original)` for each step, whose name is like "pause save". */
export async function wrapSteps(around) {
  if (!isMainThread) return;
  const { Engine } = await import("../../dist/chunks/engine.js");
  const { recover } = Engine.prototype;
  // A node hands all of its verbs to this before it takes any request.
  Engine.prototype.recover = function (verbs) {
    for (const verb of verbs) {
      verb.steps = verb.steps.map((step) => ({
        ...step,
        run: (run) => around(`${verb.kind} ${step.name}`, run, () => step.run(run)),
      }));
    }
    return recover.call(this, verbs);
  };
}
