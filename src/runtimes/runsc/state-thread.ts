import { parentPort } from "node:worker_threads";
import { messageOf } from "../../core/errors.js";
import { repairImage } from "./legacy/repair.js";
import { heldFiles } from "./mounts/held-files.js";
import { isTorn } from "./torn-state.js";

const TASKS = {
  repairImage,
  isTorn,
  heldFiles: (path: string) => heldFiles(path, "plain"),
  heldFilesOfOld: (path: string) => heldFiles(path, "chunked"),
};
export type Tasks = typeof TASKS;

parentPort?.on("message", ({ task, path }: { task: keyof Tasks; path: string }) => {
  try {
    parentPort?.postMessage({ result: TASKS[task](path) });
  } catch (error) {
    parentPort?.postMessage({ failure: messageOf(error) });
  }
});
