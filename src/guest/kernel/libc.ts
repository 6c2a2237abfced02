import { dirname, join } from "node:path";
import { promisify } from "node:util";
import type * as Koffi from "koffi";
import { type Bytes, CLibrary } from "../../core/c-library.js";
import { bindSpawn } from "../../core/posix-spawn.js";

// The addon is loaded without its package, whose wrapper would slow every restore.
const addon = { exports: {} };
process.dlopen(addon, join(dirname(process.argv[1] ?? ""), "koffi.node"));
const koffi = addon.exports as typeof Koffi;
const c = new CLibrary(koffi);

export const O_CLOEXEC = 0x80000;

/** The calls that Node.js lacks. Variadic ones take only integers here, so fixed types are safe. */
export const libc = {
  pipe2: c.settingErrno<[Int32Array, number]>("int pipe2(void *, int)"),
  fcntl: c.settingErrno<[number, number, number]>("int fcntl(int, int, long)"),
  ioctl: c.settingErrno<[number, number, Bytes | null]>("int ioctl(int, unsigned long, void *)"),
  /** It fails only if there is no child, so its errno is of no interest. */
  waitpid: c.func("int waitpid(int, void *, int)"),
  clockSettime: c.settingErrno<[number, Bytes]>("int clock_settime(int, void *)"),
  sethostname: c.settingErrno<[string, number]>("int sethostname(const char *, size_t)"),
  prctl: c.settingErrno<[number, number, 0, 0, 0]>("int prctl(int, long, long, long, long)"),
  syscall: c.settingErrno<[number, number, number, number]>("long syscall(long, long, long, long)"),
  syscallWithList: c.settingErrno<[number, number, Bytes]>("long syscall(long, long, void *)"),

  mount: c.settingErrno<[string, string, string, number, string]>(
    "int mount(const char *, const char *, const char *, unsigned long, const char *)",
  ),
  unmount: c.settingErrno<[string, number]>("int umount2(const char *, int)"),
  mkfifo: c.settingErrno<[string, number]>("int mkfifo(const char *, unsigned int)"),
  dup2: c.settingErrno<[number, number]>("int dup2(int, int)"),
  prlimit: c.settingErrno<[number, number, Bytes | null, Bytes | null]>(
    "int prlimit(int, int, void *, void *)",
  ),
  /** It gives -1 for a process that has gone. */
  getpgid: c.func("int getpgid(int)"),
  sysinfo: c.settingErrno<[Bytes]>("int sysinfo(void *)"),
  /** It runs on another thread, so that the agent answers while the disk is slow. */
  sync: (): Promise<void> => promisify(c.func("void sync()").async)(),

  setAttribute: c.settingErrno<[number, string, Bytes, number, 0]>(
    "int fsetxattr(int, const char *, void *, size_t, int)",
  ),
  listAttributes: c.settingErrno<[Bytes, Bytes, number]>("long llistxattr(void *, void *, size_t)"),
  getAttribute: c.settingErrno<[Bytes, string, Bytes, number]>(
    "long lgetxattr(void *, const char *, void *, size_t)",
  ),

  socket: c.settingErrno<[number, number, 0]>("int socket(int, int, int)"),
  bind: c.settingErrno<[number, Bytes, number]>("int bind(int, void *, unsigned int)"),
  recvfrom: c.settingErrno<[number, Bytes, number, number, Bytes, Bytes]>(
    "long recvfrom(int, void *, size_t, int, void *, void *)",
  ),
  sendto: c.settingErrno<[number, Bytes, number, number, Bytes, number]>(
    "long sendto(int, void *, size_t, int, void *, unsigned int)",
  ),
  write: c.settingErrno<[number, Bytes, number]>("long write(int, void *, size_t)"),
  listen: c.settingErrno<[number, number]>("int listen(int, int)"),

  inotifyInit: c.settingErrno<[number]>("int inotify_init1(int)"),
  inotifyAdd: c.settingErrno<[number, Bytes, number]>(
    "int inotify_add_watch(int, void *, unsigned int)",
  ),
  /** It fails only for a watch that is gone already, so its errno is of no interest. */
  inotifyRemove: c.func("int inotify_rm_watch(int, int)"),

  spawn: bindSpawn(c),
};

/** Watches a descriptor on the event loop. Unlike Node's streams, it also serves a PTY's master. */
export const poll = koffi.node.poll;
export type PollHandle = ReturnType<typeof poll>;
