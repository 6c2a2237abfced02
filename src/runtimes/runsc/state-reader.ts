// A busy guest's saved state takes long enough to read that it would stall other instances' streams.
import { once } from "node:events";
import { join } from "node:path";
import { Worker } from "node:worker_threads";
import pLimit from "p-limit";
import { STATE_FILE } from "./checkpoint.js";
import type { Tasks } from "./state-thread.js";

const inTurn = pLimit(1);
let current: Worker | undefined;

function forgetThread(): void {
  current = undefined;
}

/** Runs a task on the state file in this folder, in another thread. */
export function readState<Task extends keyof Tasks>(task: Task, folder: string) {
  return inTurn(async (): Promise<ReturnType<Tasks[Task]>> => {
    current ??= new Worker(new URL("./state-thread.js", import.meta.url));
    const thread = current.once("exit", forgetThread);
    thread.postMessage({ task, path: join(folder, STATE_FILE) });
    const [{ result, failure }] = await once(thread, "message");
    thread.off("exit", forgetThread).unref();
    if (failure) throw new Error(`The saved state could not be checked: ${failure}`);
    return result;
  });
}
