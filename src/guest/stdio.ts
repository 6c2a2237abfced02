import { closeSync, constants, fchownSync, openSync } from "node:fs";
import type { TermSize } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import { libc } from "./libc.js";
import type { Channel } from "./output-buffer.js";
import type { ChildEnds } from "./spawn.js";
import type { User } from "./users.js";

const O_CLOEXEC = 0x80000;
const F_DUPFD_CLOEXEC = 1030;
const TIOCGPGRP = 0x540f;
const TIOCSWINSZ = 0x5414;
const TIOCGPTN = 0x80045430;
const TIOCSPTLCK = 0x40045431;

/**
 * `pipes` gives three pipes and `pty` a terminal. `captured` and `merged` read from /dev/null,
 * and `merged` sends stderr down stdout's pipe, which keeps the two in order.
 */
export type StdioKind = "pipes" | "pty" | "captured" | "merged";

export interface Stdio {
  child: ChildEnds;
  input?: number;
  outputs: [Channel, number][];
  /** The terminal's own side, which the agent holds open for as long as the command runs. */
  terminal?: number;
}

/**
 * Opens a command's descriptors and calls `start` with them. Afterwards only the agent's ends stay
 * open, or none if it throws. The user owns them all, or it could not open /dev/stdout.
 */
export function withStdio<T>(kind: StdioKind, user: User, start: (stdio: Stdio) => T): T {
  const opened: number[] = [];
  const track = (fd: number) => {
    opened.push(fd);
    return fd;
  };
  let kept: (number | undefined)[] = [];
  try {
    const stdio = kind === "pty" ? openTerminal(user, track) : openPipes(kind, user, track);
    const result = start(stdio);
    kept = [stdio.input, stdio.terminal, ...stdio.outputs.map(([, fd]) => fd)];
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
  try {
    libc.ioctl(master, TIOCGPGRP, new Int32Array(1));
    return true;
  } catch {
    return false;
  }
}

type Track = (fd: number) => number;

function openPipes(kind: StdioKind, user: User, track: Track): Stdio {
  const pipe = () => {
    const ends = new Int32Array(2);
    libc.pipe2(ends, O_CLOEXEC);
    const [read = -1, write = -1] = ends.map(track);
    fchownSync(read, user.uid, user.gid);
    return { read, write };
  };
  const stdin = kind === "pipes" ? pipe() : undefined;
  const stdout = pipe();
  const stderr = kind === "merged" ? stdout : pipe();
  const outputs: Stdio["outputs"] = [["stdout", stdout.read]];
  if (stderr !== stdout) outputs.push(["stderr", stderr.read]);
  const child = [stdin?.read ?? "/dev/null", stdout.write, stderr.write] as const;
  return { child, input: stdin?.write, outputs };
}

function openTerminal(user: User, track: Track): Stdio {
  const flags = constants.O_RDWR | constants.O_NOCTTY;
  const master = track(openSync("/dev/ptmx", flags));
  const number = new Uint32Array(1);
  libc.ioctl(master, TIOCSPTLCK, Int32Array.of(0));
  libc.ioctl(master, TIOCGPTN, number);
  const path = `/dev/pts/${number[0]}`;
  const terminal = track(openSync(path, flags));
  fchownSync(terminal, user.uid, user.gid);
  // The event loop allows one watcher to a descriptor, so writing gets a copy of its own.
  const input = track(libc.fcntl(master, F_DUPFD_CLOEXEC, 3));
  return { child: [path, 0, 0], input, outputs: [["stdout", master]], terminal };
}
