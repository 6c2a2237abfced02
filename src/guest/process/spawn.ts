import { accessSync, constants, statSync } from "node:fs";
import { resolve } from "node:path";
import { hasErrno } from "../../core/errors.js";
import { orNothing, succeeds } from "../errors.js";
import { asUser } from "../kernel/credentials.js";
import { finishRelease, holdNewProcess } from "../kernel/hold.js";
import { libc } from "../kernel/libc.js";
import { type Role, withOomScore } from "../kernel/oom-scores.js";
import type { Launch } from "./launch.js";

const SYS_CLOSE_RANGE = 436;
const CLOSE_RANGE_CLOEXEC = 4;
/** Older releases of gVisor take any higher number as negative, and then do nothing. */
const LAST_FD = 2 ** 31 - 1;

/** Stdin as a descriptor or a path. A terminal's path becomes the controlling terminal. */
export type ChildEnds = readonly [stdin: number | string, stdout: number, stderr: number];

/** Something that a command needs does not exist, which a shell reports as 127. */
export class MissingError extends Error {}

/** Starts a program as the leader of a new session, and returns its process id. */
export function spawn(launch: Launch, ends: ChildEnds, role: Role): number {
  const { argv, env, workdir: cwd } = launch;
  const start = () => {
    checkWorkdir(cwd);
    const path = findProgram(launch);
    try {
      return libc.spawn({
        path,
        argv,
        env,
        cwd,
        descriptors: ends.entries(),
        isSessionLeader: true,
      });
    } catch (error) {
      throw explained(error, path);
    }
  };
  // Descriptors that the agent inherited, or that OpenSSL opened, are not yet close-on-exec. Linux
  // before 5.11 lacks this call, and a leaked /dev/urandom is no reason to refuse a command.
  orNothing(() => libc.syscall(SYS_CLOSE_RANGE, 3, LAST_FD, CLOSE_RANGE_CLOEXEC));
  finishRelease();
  const pid = withOomScore(role, () => asUser(launch.user, start));
  holdNewProcess(pid);
  return pid;
}

function checkWorkdir(workdir: string): void {
  if (!statSync(workdir, { throwIfNoEntry: false })?.isDirectory()) {
    throw new MissingError(`there is no working directory ${workdir}. Create it or name another`);
  }
  if (!isExecutable(workdir)) {
    throw new Error(`its user may not enter the working directory ${workdir}. Name another`);
  }
}

/** Searches the command's own PATH. A file that cannot run is chosen only if no other can. */
function findProgram({ argv: [name], env, workdir }: Launch): string {
  if (!name) throw new MissingError("no program was named. Give a command");
  const searched = !name.includes("/");
  let unusable: string | undefined;
  for (const dir of searched ? (env.PATH ?? "").split(":") : [""]) {
    const path = resolve(workdir, dir, name);
    try {
      const stat = statSync(path, { throwIfNoEntry: false });
      if (stat?.isFile() && isExecutable(path)) return path;
      if (stat?.isFile() || (stat && !searched)) unusable ??= path;
    } catch {
      // A folder that the user cannot search is passed over, as a shell does.
      if (!searched) unusable = path;
    }
  }
  if (unusable) throw new Error(`${unusable} is not executable. Check its permissions`);
  const where = searched ? `in PATH (${env.PATH})` : `at ${resolve(workdir, name)}`;
  throw new MissingError(`no such program ${where}. Check its name, or install it in the image`);
}

function isExecutable(path: string): boolean {
  return succeeds(() => accessSync(path, constants.X_OK));
}

/** The program was just found, so the kernel's own message would mislead. */
function explained(error: unknown, program: string): unknown {
  if (hasErrno(error, "ENOENT")) {
    return new MissingError(
      `the interpreter or loader that ${program} names does not exist. Check its "#!" line, which must not end in CRLF, or the C library that it was built for`,
    );
  }
  if (hasErrno(error, "ENOEXEC")) {
    return new Error(`${program} is not a program for this machine. A script needs a "#!" line`);
  }
  return error;
}
