import { readFileSync } from "node:fs";
import { parentPort } from "node:worker_threads";
import { messageOf } from "../../core/errors.js";
import { repairImage } from "./legacy/repair.js";
import { StateFile } from "./state-file.js";

/** Whether the table of connections has an entry that lost its connection while it was being saved. */
export function isTorn(path: string): boolean {
  const file = new StateFile(readFileSync(path), "plain");
  const endpointsOf = (type: string) =>
    file.structs(`pkg/tcpip/stack.${type}`).map((it) => it.field("endpoints"));
  return (
    endpointsOf("endpointsByNIC").some((map) => file.mapValues(map).length === 0) ||
    endpointsOf("multiPortEndpoint").some((slice) => !file.hasFirst(slice))
  );
}

const TASKS = { repairImage, isTorn };
export type Tasks = typeof TASKS;

parentPort?.on("message", ({ task, path }: { task: keyof Tasks; path: string }) => {
  try {
    parentPort?.postMessage({ result: TASKS[task](path) });
  } catch (error) {
    parentPort?.postMessage({ failure: messageOf(error) });
  }
});
