import { constants } from "node:os";
import { dirname, join } from "node:path";
import { promisify } from "node:util";
import type * as Koffi from "koffi";

// The addon is loaded without its package, whose wrapper would slow every restore.
const addon = { exports: {} };
process.dlopen(addon, join(dirname(process.argv[1] ?? ""), "koffi.node"));
const koffi = addon.exports as typeof Koffi;
const library = koffi.load("libc.so.6");
const strerror = library.func("const char *strerror(int)");

/** An error like those of `node:fs`, with the name of the errno as its `code`. */
function systemError(what: string, errno: number): Error {
  const code = Object.entries(constants.errno).find(([, value]) => value === errno)?.[0];
  return Object.assign(new Error(`${what}: ${strerror(errno)}`), { code, errno: -errno });
}

/** Binds a function that returns -1 and sets errno when it fails. The binding throws instead. */
function settingErrno<Args extends unknown[]>(prototype: string): (...args: Args) => number {
  const call = library.func(prototype);
  return (...args) => {
    const result = Number(call(...args));
    const errno = koffi.errno();
    if (result === -1) throw systemError(call.info.name, errno);
    return result;
  };
}

/** Binds a function that returns its errno. The binding throws instead. */
function returningErrno<Args extends unknown[]>(prototype: string): (...args: Args) => void {
  const call = library.func(prototype);
  return (...args) => {
    const errno: number = call(...args);
    if (errno !== 0) throw systemError(call.info.name, errno);
  };
}

type Bytes = ArrayBufferView;
type Strings = (string | null)[];

/** The calls that Node.js lacks. Variadic ones take only integers here, so fixed types are safe. */
export const libc = {
  pipe2: settingErrno<[Int32Array, number]>("int pipe2(void *, int)"),
  fcntl: settingErrno<[number, number, number]>("int fcntl(int, int, long)"),
  ioctl: settingErrno<[number, number, Bytes | null]>("int ioctl(int, unsigned long, void *)"),
  waitpid: settingErrno<[number, Int32Array, number]>("int waitpid(int, void *, int)"),
  clockSettime: settingErrno<[number, BigInt64Array]>("int clock_settime(int, void *)"),
  sethostname: settingErrno<[string, number]>("int sethostname(const char *, size_t)"),
  prctl: settingErrno<[number, number, 0, 0, 0]>("int prctl(int, long, long, long, long)"),
  syscall: settingErrno<[number, number, number, number]>("long syscall(long, long, long, long)"),
  syscallWithList: settingErrno<[number, number, Bytes]>("long syscall(long, long, void *)"),

  mount: settingErrno<[string, string, string, number, string]>(
    "int mount(const char *, const char *, const char *, unsigned long, const char *)",
  ),
  /** It runs on another thread, so that the agent answers while the disk is slow. */
  sync: (): Promise<void> => promisify(library.func("void sync()").async)(),

  inotifyInit: settingErrno<[number]>("int inotify_init1(int)"),
  inotifyAdd: settingErrno<[number, Bytes, number]>(
    "int inotify_add_watch(int, void *, unsigned int)",
  ),
  /** It fails only for a watch that is gone already, so its errno is of no interest. */
  inotifyRemove: library.func("int inotify_rm_watch(int, int)"),

  spawn: returningErrno<[Int32Array, string, Bytes, Bytes, Strings, Strings]>(
    "int posix_spawn(void *, const char *, void *, void *, const char **, const char **)",
  ),
  initAttributes: returningErrno<[Bytes]>("int posix_spawnattr_init(void *)"),
  setFlags: returningErrno<[Bytes, number]>("int posix_spawnattr_setflags(void *, short)"),
  setDefaultSignals: returningErrno<[Bytes, Bytes]>(
    "int posix_spawnattr_setsigdefault(void *, void *)",
  ),
  initActions: returningErrno<[Bytes]>("int posix_spawn_file_actions_init(void *)"),
  destroyActions: returningErrno<[Bytes]>("int posix_spawn_file_actions_destroy(void *)"),
  addDup2: returningErrno<[Bytes, number, number]>(
    "int posix_spawn_file_actions_adddup2(void *, int, int)",
  ),
  addOpen: returningErrno<[Bytes, number, string, number, number]>(
    "int posix_spawn_file_actions_addopen(void *, int, const char *, int, unsigned int)",
  ),
  addChdir: returningErrno<[Bytes, string]>(
    "int posix_spawn_file_actions_addchdir_np(void *, const char *)",
  ),
};

/** Watches a descriptor on the event loop. Unlike Node's streams, it also serves a PTY's master. */
export const poll = koffi.node.poll;
export type PollHandle = ReturnType<typeof poll>;
