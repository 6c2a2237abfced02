// The program that stands between one sandbox and its disk's files.
//
// A guest's `write` succeeds long before its blocks reach those, and its file system drops what
// they then refuse. So this program never refuses for want of room: it holds the request until
// there is some. It has the FUSE connection as descriptor 3, and ends when the disk is closed.
import {
  closeSync,
  mkdirSync,
  readFileSync,
  readSync,
  rmSync,
  writeFileSync,
  writeSync,
} from "node:fs";
import { dirname, join } from "node:path";
import { readClaimed } from "../host/claimed-file.js";
import { listenAt } from "../host/descriptors.js";
import { libc } from "../host/libc.js";
import {
  type Assignment,
  LENT,
  PID_FILE,
  PROCESS_TITLE,
  SHORTAGE_FILE,
  type Shortage,
  SOCKET_FILE,
  WAITING_FILE,
} from "./control-files.js";
import { FuseFile } from "./fuse-file.js";
import { WaitingDisk } from "./waiting-disk.js";

const FUSE_FD = 3;
const RETRY_MS = 50;
const IDLE_MS = 1000;
const POLLIN = 1;
const FIONBIO = 0x5421;
const PR_SET_IO_FLUSHER = 57;

initialize(process.argv.slice(2));
const assignment = readFileSync(0, "utf8");
// Without one, this was a spare, and its node has ended.
if (assignment) serve(JSON.parse(assignment));

/** Does all that needs no disk, so that a wake does not wait for it. */
function initialize(cgroupFiles: string[]): void {
  process.title = PROCESS_TITLE;
  // When the host shuts down, the sandbox ends first, and its last writes need this process.
  process.on("SIGTERM", () => {});
  const { prctl } = libc();
  for (const file of cgroupFiles) {
    mkdirSync(dirname(file), { recursive: true });
    writeFileSync(file, "0");
  }
  // A host that is short of memory must neither kill this process, nor make it wait for writes that
  // only it can do. Both take CAP_SYS_RESOURCE, which some containers withhold.
  attempt(() => writeFileSync("/proc/self/oom_score_adj", "-1000"));
  attempt(() => prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0));
}

function serve({ folder, runDir, claimedPath }: Assignment): void {
  const [pidPath, waitingPath] = [join(runDir, PID_FILE), join(runDir, WAITING_FILE)];
  const [shortagePath, socketPath] = [join(runDir, SHORTAGE_FILE), join(runDir, SOCKET_FILE)];
  const disk = new WaitingDisk(folder, {
    claimedBytes: () => readClaimed(claimedPath),
    shortage: () => (attempt(() => readFileSync(shortagePath, "utf8")) || "wait") as Shortage,
  });
  const file = new FuseFile(FUSE_FD, disk);
  // The kernel may withdraw a request that a poll has found, and a read would then wait for the next.
  libc().ioctl(FUSE_FD, FIONBIO, Int32Array.of(1));
  rmSync(socketPath, { force: true });
  const listener = listenAt(socketPath);
  writeFileSync(pidPath, String(process.pid));

  let isWaiting = false;
  while (file.isInUse) {
    // Reads are still answered while writes wait.
    const timeoutMs = isWaiting ? RETRY_MS : disk.hasUnsavedZeros ? IDLE_MS : -1;
    const [hasRequest, hasBorrower] = poll([FUSE_FD, listener], timeoutMs);
    // A guest discards only after its own sync. If this one fails, its next sync does too.
    if (!hasRequest && disk.hasUnsavedZeros) attempt(() => disk.sync());
    if (hasRequest) file.serveNext();
    if (hasBorrower) lend(disk, libc().accept(listener, null, null));
    if (isWaiting) file.retryPostponed();
    if (file.hasPostponed === isWaiting) continue;
    isWaiting = file.hasPostponed;
    if (isWaiting) attempt(() => writeFileSync(waitingPath, ""));
    else rmSync(waitingPath, { force: true });
  }
  // If this throws, the server counts as killed, and its last writes as lost.
  while (!disk.sync()) poll([], RETRY_MS);
  for (const path of [waitingPath, pidPath]) rmSync(path, { force: true });
}

/** The node's death closes the connection too, so the guest does not wait for a node that is gone. */
function lend(disk: WaitingDisk, connection: number): void {
  const reply = (text: string) => attempt(() => writeSync(connection, text));
  const fault = faultOfSync(disk);
  if (fault) reply(fault);
  else disk.lend(() => reply(LENT) && attempt(() => readSync(connection, Buffer.alloc(1))));
  closeSync(connection);
}

function faultOfSync(disk: WaitingDisk): string | undefined {
  try {
    return disk.sync() ? undefined : "The host's disk is full.";
  } catch (error) {
    return String(error);
  }
}

/** Waits until one of the descriptors can be read, and says which can. */
function poll(fds: number[], timeoutMs: number): boolean[] {
  // Each entry is a descriptor, the events to wait for, and in the upper half the events that came.
  const entries = new Int32Array(2 * fds.length);
  for (const [n, fd] of fds.entries()) entries.set([fd, POLLIN], 2 * n);
  attempt(() => libc().poll(entries, fds.length, timeoutMs));
  return fds.map((_, n) => entries[2 * n + 1] !== POLLIN);
}

function attempt<T>(work: () => T): T | undefined {
  try {
    return work();
  } catch {
    return undefined;
  }
}
