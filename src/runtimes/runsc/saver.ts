import { mkdir, statfs } from "node:fs/promises";
import { join } from "node:path";
import { messageOf } from "../../core/errors.js";
import { milestone } from "../../core/milestones.js";
import { remove } from "../../host/files.js";
import { run } from "../../host/programs.js";
import { writeBackDuring } from "../../host/write-back.js";
import type { RunDir } from "../local/run-dir.js";
import { CONTAINER_ID, runscFlags } from "./config.js";

const SAVE_TIMEOUT_MS = 15 * 60_000;
export const PAGES_FILE = "pages.img";
const NEARLY_FULL_BYTES = 32 << 20;

/** Runs a runsc command on an instance's sandbox, with the binary that started it. */
async function runsc(dir: RunDir, command: string[], signal?: AbortSignal): Promise<void> {
  const args = [...runscFlags(dir), ...command, CONTAINER_ID];
  await run(dir.file("bundle/runsc/runsc"), args, { signal, timeoutMs: SAVE_TIMEOUT_MS });
}

export async function thaw(dir: RunDir): Promise<void> {
  await runsc(dir, ["resume"]).catch((error) => {
    if (!/cannot resume container .* in state running/.test(messageOf(error))) throw error;
  });
}

/** The parts of one save of one sandbox. */
export class Saver {
  constructor(
    private readonly dir: RunDir,
    readonly folder: string,
    private readonly signal: AbortSignal,
    /** Waits for the freeze, and gives the sandbox the memory for it and for the save. */
    private readonly provideFor: (freezing: Promise<void>) => Promise<void>,
  ) {}

  async freeze(): Promise<void> {
    await this.provideFor(runsc(this.dir, ["pause"], this.signal));
    milestone("`runsc pause`");
  }

  thaw(): Promise<void> {
    return thaw(this.dir);
  }

  async write(): Promise<void> {
    // runsc refuses a folder that holds an earlier try.
    await remove(this.folder);
    await mkdir(this.folder, { mode: 0o700 });
    // Without -leave-running, a save that fails takes the sandbox with it. Even a current gVisor then
    // also aborts connections while it writes the epoll queues, which can leave the workload deaf.
    const flags = ["-leave-running", "-compression=none", "-exclude-committed-zero-pages"];
    const command = ["checkpoint", ...flags, "-image-path", this.folder];
    await writeBackDuring(join(this.folder, PAGES_FILE), runsc(this.dir, command, this.signal));
    milestone("`runsc checkpoint`");

    // On a disk that fills up, runsc can leave the pages short and still report success.
    const { bfree, bsize } = await statfs(this.folder);
    if (bfree * bsize < NEARLY_FULL_BYTES) throw new Error("The disk is full after the save");
  }
}
