// Loaded into a real node with --import. During a checkpoint it copies the machine's memory into the
// folder that FREEZE_COPIES names, at the first and at the last moment of the freeze.
import { copyFile } from "node:fs/promises";
import { join } from "node:path";
import { wrapSteps } from "../support/wrap-steps.mjs";

await wrapSteps((name, run, original) => {
  if (name !== "checkpoint capture") return original();
  const { snapshots, id } = run.target;
  const { save, thaw } = Object.getPrototypeOf(snapshots);
  const memory = snapshots.machines.memoryPath(id);
  const copy = (name) => copyFile(memory, join(process.env.FREEZE_COPIES, name));
  snapshots.save = (...args) => save.apply(snapshots, args).finally(() => copy("first"));
  snapshots.thaw = (...args) => copy("last").then(() => thaw.apply(snapshots, args));
  return original().finally(() => {
    delete snapshots.save;
    delete snapshots.thaw;
  });
});
