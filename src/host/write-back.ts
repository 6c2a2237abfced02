import { open } from "node:fs/promises";
import { setTimeout } from "node:timers/promises";
import { unlessMissing } from "./files.js";
import { libc } from "./libc.js";

const GAP_MS = 10;
const SYNC_FILE_RANGE_WRITE = 2;

/**
 * Starts writing a file to the disk while another program is still producing it, so that a later sync
 * has little to do. It makes nothing durable. An early sync would consume a write error, and the
 * later one would then miss it.
 */
export async function writeBackDuring(path: string, making: Promise<void>): Promise<void> {
  let isMade = false;
  async function writeBack(): Promise<void> {
    for (await setTimeout(GAP_MS); !isMade; await setTimeout(GAP_MS)) {
      const file = await unlessMissing(open(path, "r"));
      if (!file) continue;
      await libc()
        .syncFileRange(file.fd, 0, 0, SYNC_FILE_RANGE_WRITE)
        .finally(() => file.close());
    }
  }
  writeBack().catch(() => {});
  await making.finally(() => {
    isMade = true;
  });
}
