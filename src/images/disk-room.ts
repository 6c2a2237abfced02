import { statfsSync } from "node:fs";
import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";

const KEEP_FREE_BYTES = 256 << 20;
const KEEP_FREE_INODES = 10_000;
/** Looking an image up takes next to nothing, and must work on a disk that is short already. */
const ALWAYS_ALLOWED = { bytes: 1 << 20, inodes: 100 };
/** No disk can fill the space that is kept free in this time. */
const CHECK_MS = 50;

/**
 * Runs work that writes to `dir`, and aborts it before the disk is full or the room that others have
 * claimed is gone. It cannot claim its own: no manifest says how large an image is once it is unpacked.
 */
export async function abortBeforeDiskFills<T>(
  dir: string,
  claimedBytes: () => number,
  work: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const before = statfsSync(dir);
  const floorBytes = before.bavail * before.bsize - ALWAYS_ALLOWED.bytes;
  const leastInodes = Math.min(KEEP_FREE_INODES, before.ffree - ALWAYS_ALLOWED.inodes);
  const controller = new AbortController();
  const check = () => {
    try {
      const { bavail, bsize, ffree } = statfsSync(dir);
      const leastBytes = Math.min(KEEP_FREE_BYTES + claimedBytes(), floorBytes);
      if (bavail * bsize < leastBytes) throw noRoom(`${KEEP_FREE_BYTES >> 20} MiB`);
      if (ffree < leastInodes) throw noRoom(`${KEEP_FREE_INODES} inodes`);
    } catch (error) {
      controller.abort(error);
    }
  };

  const timer = setInterval(check, CHECK_MS);
  const result = await work(controller.signal).finally(() => clearInterval(timer));
  check();
  controller.signal.throwIfAborted();
  return result;
}

function noRoom(free: string): BaristaError {
  return new BaristaError(
    ErrorReason.RESOURCES_EXHAUSTED,
    `The image or the capsule does not fit on the node's disk, where ${free} must stay free. ` +
      'Free some space; "barista df" shows what takes it, and "barista gc --all" removes unused images.',
  );
}
