// The program that stands between one sandbox and its disk's sparse file.
//
// A guest's `write` succeeds long before its blocks reach that file, and its file system drops what
// the file then refuses. So this program never refuses for want of room: it holds the request until
// there is some. It has the FUSE connection as descriptor 3, and ends when the disk is closed.
import { mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { readClaimed } from "../host/claimed-file.js";
import { libc } from "../host/libc.js";
import {
  type Assignment,
  PID_FILE,
  PROCESS_TITLE,
  SHORTAGE_FILE,
  type Shortage,
  WAITING_FILE,
} from "./control-files.js";
import { FuseFile } from "./fuse-file.js";
import { WaitingFile } from "./waiting-file.js";

const FUSE_FD = 3;
const RETRY_MS = 50;
const POLLIN = 1;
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

function serve({ diskPath, runDir, claimedPath }: Assignment): void {
  const [pidPath, waitingPath] = [join(runDir, PID_FILE), join(runDir, WAITING_FILE)];
  const shortagePath = join(runDir, SHORTAGE_FILE);
  const backing = new WaitingFile(diskPath, {
    claimedBytes: () => readClaimed(claimedPath),
    shortage: () => (attempt(() => readFileSync(shortagePath, "utf8")) || "wait") as Shortage,
  });
  const file = new FuseFile(FUSE_FD, backing);
  writeFileSync(pidPath, String(process.pid));
  while (file.isInUse) {
    file.serveNext();
    if (!file.hasPostponed) continue;
    attempt(() => writeFileSync(waitingPath, ""));
    while (file.isInUse && file.hasPostponed) {
      // Reads are still answered.
      if (hasRequestWithin(RETRY_MS)) file.serveNext();
      file.retryPostponed();
    }
    rmSync(waitingPath, { force: true });
  }
  rmSync(pidPath, { force: true });
}

function hasRequestWithin(timeoutMs: number): boolean {
  return !!attempt(() => libc().poll(Int32Array.of(FUSE_FD, POLLIN), 1, timeoutMs));
}

function attempt<T>(work: () => T): T | undefined {
  try {
    return work();
  } catch {
    return undefined;
  }
}
