// Whoever writes a disk, or changes its chain, has the lock of its folder. It ends with its process.
import { open } from "node:fs/promises";
import { connect, type Socket } from "node:net";
import { hasErrno } from "../core/errors.js";
import { libc } from "../host/libc.js";
import { pollUntil } from "../host/processes.js";
import { FLOCK, LENT } from "./control-files.js";

const LOCK_TIMEOUT_MS = 60_000;
/** The server first syncs all that the guest has written. */
const LOAN_TIMEOUT_MS = 10 * 60_000;

/**
 * Runs work with the folder's lock. If a server has it, that is asked at `socketPath` to lend the
 * disk, and the guest's requests wait meanwhile. Without that path, this waits for the server to end.
 */
export async function withLock<T>(
  folder: string,
  socketPath: string | undefined,
  work: () => Promise<T>,
): Promise<T> {
  const file = await open(folder, "r");
  let loan: Socket | undefined;
  try {
    await pollUntil(`the lock of ${folder}`, LOCK_TIMEOUT_MS, async () => {
      if (tryLock(file.fd)) return true;
      if (socketPath) loan ??= await borrow(socketPath);
      return tryLock(file.fd);
    });
    return await work();
  } finally {
    // A child that is just being started shares the descriptor, so a close alone may not unlock it.
    libc().flock(file.fd, FLOCK.unlock);
    loan?.destroy();
    await file.close();
  }
}

/** Has the server sync the disk and unlock it until the socket closes. It gives nothing if none serves. */
export function borrow(socketPath: string): Promise<Socket | undefined> {
  return new Promise((resolve, reject) => {
    const socket = connect(socketPath).setEncoding("utf8").setTimeout(LOAN_TIMEOUT_MS);
    const fail = (why: string) => {
      reject(new Error(`The disk's server could not sync the disk: ${why}`));
      socket.destroy();
    };
    socket.once("timeout", () => fail("it does not answer"));
    socket.once("data", (reply: string) =>
      reply === LENT ? resolve(socket.setTimeout(0)) : fail(reply),
    );
    socket.on("error", (error) => {
      if (!hasErrno(error, "ENOENT", "ECONNREFUSED", "ECONNRESET")) fail(error.message);
    });
    socket.once("close", () => resolve(undefined));
  });
}

function tryLock(fd: number): boolean {
  try {
    libc().flock(fd, FLOCK.exclusive | FLOCK.withoutWaiting);
    return true;
  } catch (error) {
    if (hasErrno(error, "EAGAIN", "EWOULDBLOCK")) return false;
    throw error;
  }
}
