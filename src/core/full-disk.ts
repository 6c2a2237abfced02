const FULL_BELOW_BYTES = 1 << 20;

/** Whether a file system, as `statfs` describes it, has run out of space or of inodes. */
export function isFull(left: { bavail: number; bsize: number; ffree: number }): boolean {
  return left.bavail * left.bsize < FULL_BELOW_BYTES || left.ffree === 0;
}
