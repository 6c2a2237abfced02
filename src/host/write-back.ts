import { open } from "node:fs/promises";
import { setTimeout } from "node:timers/promises";
import { unlessMissing } from "./files.js";
import { libc } from "./libc.js";

const GAP_MS = 10;
const SYNC_FILE_RANGE_WRITE = 2;

/**
 * Has the disk write a file while another program still makes it, so that a later sync finds little
 * to do. It makes nothing durable. Unlike a sync it also takes no note of a failed write, which
 * that later one would then miss.
 */
export async function writeBackDuring(path: string, making: Promise<void>): Promise<void> {
  let isMade = false;
  async function writeBack(): Promise<void> {
    for (await setTimeout(GAP_MS); !isMade; await setTimeout(GAP_MS)) {
      const file = await unlessMissing(open(path, "r"));
      await (file &&
        libc()
          .syncFileRange(file.fd, 0, 0, SYNC_FILE_RANGE_WRITE)
          .finally(() => file.close()));
    }
  }
  writeBack().catch(() => {});
  await making.finally(() => {
    isMade = true;
  });
}
