import { mkdir, statfs } from "node:fs/promises";
import { join } from "node:path";
import { milestone } from "../../core/milestones.js";
import { remove, syncPath } from "../../host/files.js";
import { writeBackDuring } from "../../host/write-back.js";
import type { RunDir } from "../local/run-dir.js";
import { checkpoint, PAGES_FILE } from "./checkpoint.js";
import { explainCrash } from "./crash.js";
import { freeze, thaw } from "./freezer.js";

const NEARLY_FULL_BYTES = 32 << 20;

/** The parts of one save of one sandbox. */
export class Saver {
  constructor(
    private readonly dir: RunDir,
    private readonly bundleRef: string,
    readonly folder: string,
    private readonly signal: AbortSignal,
    /** Waits for the freeze, and gives the sandbox the memory for it and for the save. */
    private readonly provideFor: (freezing: Promise<void>) => Promise<void>,
  ) {}

  /** Both `first` and the freeze may need more memory than the sandbox has. */
  async freeze(first = Promise.resolve()): Promise<void> {
    const freezing = first.then(() => freeze(this.dir, this.bundleRef, this.signal));
    await this.provideFor(freezing).catch((error) => explainCrash(this.dir, error));
    milestone("The sandbox is frozen");
  }

  thaw(): Promise<void> {
    return thaw(this.dir);
  }

  async write(): Promise<void> {
    // runsc refuses a folder that holds an earlier try.
    await remove(this.folder);
    await mkdir(this.folder, { mode: 0o700 });
    const writing = checkpoint(this.dir, this.bundleRef, this.folder, this.signal);
    await writeBackDuring(join(this.folder, PAGES_FILE), writing).catch((error) =>
      explainCrash(this.dir, error),
    );
    milestone("gVisor writes the memory");

    // On a disk that fills up, runsc can leave the pages short and still report success.
    const { bfree, bsize } = await statfs(this.folder);
    if (bfree * bsize < NEARLY_FULL_BYTES) throw new Error("The disk is full after the save");
  }

  /** Takes most of the time that making the image durable does. */
  syncPages(): Promise<void> {
    return syncPath(join(this.folder, PAGES_FILE));
  }
}
