import { closeSync, constants, fchownSync, openSync, unlinkSync } from "node:fs";
import { PRIVATE_MOUNTS } from "../../core/guest-layout.js";
import type { Kernel, TermSize } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { succeeds } from "../errors.js";
import { isGvisor } from "../kernel/kind.js";
import { libc, O_CLOEXEC } from "../kernel/libc.js";
import type { User } from "../kernel/users.js";
import type { Channel } from "./output-buffer.js";
import type { ChildEnds } from "./spawn.js";

const F_DUPFD_CLOEXEC = 1030;
const TIOCGPGRP = 0x540f;
const TIOCSWINSZ = 0x5414;
const TIOCGPTN = 0x80045430;
const TIOCSPTLCK = 0x40045431;

/** Notes a descriptor that must be closed unless the agent keeps it. */
export type Track = (fd: number) => number;
export type OpenStdio = (user: User, kernel: Kernel, track: Track) => Stdio;

export interface Stdio {
  child: ChildEnds;
  input?: number;
  outputs: [Channel, number][];
  /** A descriptor of the command's own side, which the agent holds open while the command runs. */
  held?: number;
}

/**
 * Opens a command's descriptors and calls `start` with them. Afterwards only the agent's ends stay
 * open, or none if it throws.
 */
export function withStdio<T>(
  open: OpenStdio,
  user: User,
  kernel: Kernel,
  start: (stdio: Stdio) => T,
): T {
  const opened: number[] = [];
  const track = (fd: number) => {
    opened.push(fd);
    return fd;
  };
  let kept: (number | undefined)[] = [];
  try {
    const stdio = open(user, kernel, track);
    const result = start(stdio);
    kept = [stdio.input, stdio.held, ...stdio.outputs.map(([, fd]) => fd)];
    return result;
  } finally {
    for (const fd of opened) if (!kept.includes(fd)) closeSync(fd);
  }
}

/** A size of 0 stands for the usual 24 by 80. */
export function resizeTerminal(master: number, size?: TermSize): void {
  const rows = Math.min(size?.rows || 24, 0xffff);
  const cols = Math.min(size?.cols || 80, 0xffff);
  libc.ioctl(master, TIOCSWINSZ, Uint16Array.of(rows, cols, 0, 0));
}

/** Whether the kernel tells the master which process group is in the foreground. gVisor does not. */
export function knowsForeground(master: number): boolean {
  return succeeds(() => libc.ioctl(master, TIOCGPGRP, new Int32Array(1)));
}

interface Pipe {
  read: number;
  write: number;
}

/** A pipe for each output. Without `hasInput`, stdin is /dev/null. */
export function pipes({ hasInput }: { hasInput: boolean }): OpenStdio {
  return (user, kernel, track) => {
    const output = () => ownedBy(user, isGvisor(kernel) ? touchablePipe(track) : plainPipe(track));
    const stdin = hasInput ? ownedBy(user, plainPipe(track)) : undefined;
    const [stdout, stderr] = [output(), output()];
    return {
      child: [stdin?.read ?? "/dev/null", stdout.write, stderr.write],
      input: stdin?.write,
      outputs: [
        ["stdout", stdout.read],
        ["stderr", stderr.read],
      ],
    };
  };
}

/** A user can open /dev/stdout only if it owns the pipe. */
export function ownedBy({ uid, gid }: User, pipe: Pipe): Pipe {
  fchownSync(pipe.read, uid, gid);
  return pipe;
}

export function plainPipe(track: Track): Pipe {
  const ends = new Int32Array(2);
  libc.pipe2(ends, O_CLOEXEC);
  const [read = -1, write = -1] = ends.map(track);
  return { read, write };
}

/** Its folder must exist. Under gVisor, the boot makes PRIVATE_MOUNTS. */
export function namedPipe(path: string, track: Track): Pipe {
  libc.mkfifo(path, 0o600);
  const read = track(openSync(path, constants.O_RDONLY | constants.O_NONBLOCK));
  return { read, write: track(openSync(path, constants.O_WRONLY)) };
}

/** Logs are often links to /dev/stderr, and gVisor refuses a `touch` or a `chmod` of a plain pipe. */
function touchablePipe(track: Track): Pipe {
  const path = `${PRIVATE_MOUNTS}/pipe`;
  try {
    return namedPipe(path, track);
  } finally {
    succeeds(() => unlinkSync(path));
  }
}

export function terminal(size?: TermSize): OpenStdio {
  return (user, _kernel, track) => {
    const flags = constants.O_RDWR | constants.O_NOCTTY;
    const master = track(openSync("/dev/ptmx", flags));
    const number = new Uint32Array(1);
    libc.ioctl(master, TIOCSPTLCK, Int32Array.of(0));
    libc.ioctl(master, TIOCGPTN, number);
    const path = `/dev/pts/${number[0]}`;
    const slave = track(openSync(path, flags));
    fchownSync(slave, user.uid, user.gid);
    resizeTerminal(master, size);
    // The event loop allows one watcher to a descriptor, so writing gets a copy of its own.
    const input = track(libc.fcntl(master, F_DUPFD_CLOEXEC, 3));
    return { child: [path, 0, 0], input, outputs: [["stdout", master]], held: slave };
  };
}
