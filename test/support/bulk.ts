// Shell lines that make large files. Busybox's `head`, `tee` and `tr` make a system call for every few KiB, which
// in gVisor takes most of a test's time.

/** Prints so many million bytes. */
export const megabytes = (count: number, from: "urandom" | "zero" = "urandom") =>
  `dd if=/dev/${from} bs=1000000 count=${count} iflag=fullblock 2>/dev/null`;

/** Writes random bytes, and prints the sum of what it has written without reading that file. */
export const writeSummed = (path: string, count: number) =>
  `${megabytes(count)} >/dev/shm/bulk && cat /dev/shm/bulk >${path} && md5sum </dev/shm/bulk && rm /dev/shm/bulk`;
