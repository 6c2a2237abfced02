// The node keeps the free space that it has promised to its own work in a file: a decimal number of
// bytes, and its process id. Other processes and threads that write to the same disk leave that much alone.
import { constants, existsSync, readFileSync, writeFileSync } from "node:fs";

const LINE_BYTES = 32;

/** The file is overwritten in place, so that it needs no new block and a reader never finds it empty. */
export function writeClaimed(path: string, bytes: number, pid = process.pid): void {
  const flag = constants.O_WRONLY | constants.O_CREAT;
  writeFileSync(path, `${Math.ceil(bytes)} ${pid}`.padEnd(LINE_BYTES), { flag: flag as never });
}

/** A dead node's claims are ignored. Otherwise guests would wait for space that is free. */
export function readClaimed(path: string): number {
  try {
    const [bytes = 0, pid] = readFileSync(path, "utf8").split(" ").map(Number);
    return bytes > 0 && existsSync(`/proc/${pid}`) ? bytes : 0;
  } catch {
    return 0;
  }
}
