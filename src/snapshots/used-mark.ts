import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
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

export function alreadyRun(): BaristaError {
  const message = "The memory has already run once, and that sandbox is gone.";
  return new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
}
