import { statfsSync } from "node:fs";
import { MARGIN_BYTES } from "../../host/disk-reserve.js";
import type { PackFolder } from "./pack-folder.js";

/** What each piece of work on the page store is given. All of that work is synchronous. */
export interface Job {
  /** The page store's folder. */
  dir: string;
  packs: PackFolder;
  /** The file that says how much free space is claimed. A background job leaves that alone. */
  claimedPath?: string;
  /** To be called often. It throws once the job is cancelled, and waits while the job must give way. */
  throttle(): void;
  /** Tells of damage that the job gets past, and of whether it was repaired. */
  report(finding: string): void;
}

/** Finding out by trying would fill the disk under the instances that run. */
export function checkRoom(dir: string, bytes: number): void {
  const { bavail, bsize } = statfsSync(dir);
  const shortMib = Math.ceil((bytes + MARGIN_BYTES - bavail * bsize) / 2 ** 20);
  if (shortMib > 0) throw new Error(`The disk is full: it is ${shortMib} MiB short`);
}
