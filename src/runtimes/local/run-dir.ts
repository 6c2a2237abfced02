import { join } from "node:path";
import { readIfPresent } from "../../host/files.js";

/**
 * The folder under /run from which one sandbox is launched. It holds links to all that lies
 * elsewhere, so that the paths in mount options and socket names are short and plain, wherever the
 * data directory is. Like the sandbox, it is gone after a reboot and unharmed by a full disk.
 */
export class RunDir {
  constructor(readonly path: string) {}

  file(name: string): string {
    return join(this.path, name);
  }

  /** The process in a pid file, once it has been written. */
  async pid(name: "sandbox" | "holder" | "reaper"): Promise<number | undefined> {
    return Number(await readIfPresent(this.file(`${name}.pid`))) || undefined;
  }
}
