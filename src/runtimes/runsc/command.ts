import { run } from "../../host/programs.js";
import type { RunDir } from "../local/run-dir.js";
import { CONTAINER_ID, runscFlags } from "./config.js";

/** A save writes all of the memory, and a freeze or a thaw may have to wait for one. */
export const COMMAND_TIMEOUT_MS = 15 * 60_000;

/** Runs a runsc command on an instance's sandbox, with the binary that started it. */
export async function runsc(dir: RunDir, command: string[], signal?: AbortSignal): Promise<void> {
  const args = [...runscFlags(dir), ...command, CONTAINER_ID];
  await run(dir.file("bundle/runsc/runsc"), args, { signal, timeoutMs: COMMAND_TIMEOUT_MS });
}
