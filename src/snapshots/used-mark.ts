import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { remove, syncPath } from "../host/files.js";

/** A file of this name beside a snapshot's memory says that it has run, and the disk moved on. */
export const USED_MARK = "used";

/** Says durably that the memory in the folder is about to run. A failure leaves no mark. */
export async function markUsed(folder: string): Promise<void> {
  const mark = join(folder, USED_MARK);
  try {
    await writeFile(mark, "");
    await Promise.all([syncPath(mark), syncPath(folder)]);
  } catch (error) {
    await remove(mark);
    await syncPath(folder).catch(() => {});
    throw error;
  }
}

/** Takes the mark away durably, from memory that has not run after all. */
export async function unmarkUsed(folder: string): Promise<void> {
  await remove(join(folder, USED_MARK));
  await syncPath(folder);
}
