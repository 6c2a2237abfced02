// Loaded into a real node with --import. During a checkpoint it copies the machine's memory into the
// folder that FREEZE_COPIES names, at the first and at the last moment of the freeze.
import { copyFile } from "node:fs/promises";
import { join } from "node:path";
import { isMainThread } from "node:worker_threads";

if (isMainThread) {
  const { allVerbs } = await import("../../dist/chunks/verbs.js");
  const step = allVerbs.find(({ kind }) => kind === "checkpoint").steps[1];
  const capture = step.run;
  step.run = (run) => {
    const snapshots = run.runtimeSnapshots;
    const { save, thaw } = Object.getPrototypeOf(snapshots);
    const memory = snapshots.machines.memoryPath(run.instanceId);
    const copy = (name) => copyFile(memory, join(process.env.FREEZE_COPIES, name));
    snapshots.save = (...args) => save.apply(snapshots, args).then(() => copy("first"));
    snapshots.thaw = (...args) => copy("last").then(() => thaw.apply(snapshots, args));
    return capture(run).finally(() => {
      delete snapshots.save;
      delete snapshots.thaw;
    });
  };
}
