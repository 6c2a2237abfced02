import { createRequire } from "node:module";
import { promisify } from "node:util";
import type * as Koffi from "koffi";
import { type Bytes, CLibrary } from "../core/c-library.js";
import { bindSpawn } from "../core/posix-spawn.js";

let bound: ReturnType<typeof bind> | undefined;

/** The calls that Node.js lacks. They are bound on first use, since a client needs none of them. */
export function libc() {
  bound ??= bind();
  return bound;
}

function bind() {
  const koffi: typeof Koffi = createRequire(import.meta.url)("koffi");
  const c = new CLibrary(koffi);
  koffi.struct("Message", {
    name: "void *",
    nameBytes: "uint32_t",
    parts: koffi.pointer(koffi.struct({ data: "void *", bytes: "size_t" })),
    partCount: "size_t",
    control: "void *",
    controlBytes: "size_t",
    flags: "int",
  });
  return {
    spawn: bindSpawn(c),
    waitpid: c.settingErrno<[number, Int32Array, number]>("int waitpid(int, void *, int)"),
    setAffinity: c.settingErrno<[number, number, Bytes]>(
      "int sched_setaffinity(int, size_t, void *)",
    ),
    getAffinity: c.settingErrno<[number, number, Bytes]>(
      "int sched_getaffinity(int, size_t, void *)",
    ),
    /** It runs on another thread, and gives -1 for a failure. */
    syncFileRange: promisify(c.func("int sync_file_range(int, int64_t, int64_t, int)").async) as (
      ...args: [fd: number, offset: number, bytes: number, flags: number]
    ) => Promise<number>,
    ioctl: c.settingErrno<[number, number, Bytes]>("int ioctl(int, unsigned long, void *)"),
    ioctlInThread: c.settingErrnoInThread<[number, number, Bytes]>(
      "int ioctl(int, unsigned long, void *)",
    ),
    fstatvfs: c.settingErrno<[number, BigUint64Array]>("int fstatvfs(int, void *)"),
    syncfs: c.settingErrnoInThread<[number]>("int syncfs(int)"),
    fallocate: c.settingErrno<[fd: number, mode: number, offset: number, bytes: number]>(
      "int fallocate(int, int, int64_t, int64_t)",
    ),
    fallocateInThread: c.settingErrnoInThread<[fd: number, mode: 0, offset: 0, bytes: number]>(
      "int fallocate(int, int, int64_t, int64_t)",
    ),
    lseek: c.settingErrno<[fd: number, offset: number, whence: number]>(
      "int64_t lseek(int, int64_t, int)",
    ),
    /** It gives -1 if the file has no such attribute. */
    attributeBytes: c.func("long lgetxattr(void *, const char *, void *, size_t)"),
    attributeNamesBytes: c.func("long llistxattr(void *, void *, size_t)"),
    flock: c.settingErrno<[number, number]>("int flock(int, int)"),
    poll: c.settingErrno<[Bytes, number, number]>("int poll(void *, unsigned long, int)"),
    prctl: c.settingErrno<[number, number, 0, 0, 0]>("int prctl(int, long, long, long, long)"),
    /** The C library of many hosts lacks the next seven, so each takes its system call's number first. */
    fsopen: c.settingErrno<[number, string, number]>("long syscall(long, const char *, long)"),
    fsconfig: c.settingErrno<[number, number, number, string | null, string | null, 0]>(
      "long syscall(long, long, long, const char *, const char *, long)",
    ),
    fsconfigInThread: c.settingErrnoInThread<[number, number, number, null, null, 0]>(
      "long syscall(long, long, long, const char *, const char *, long)",
    ),
    fsmount: c.settingErrno<[number, number, number, number]>(
      "long syscall(long, long, long, long)",
    ),
    openTree: c.settingErrno<[number, number, string, number]>(
      "long syscall(long, long, const char *, long)",
    ),
    mountSetattr: c.settingErrno<[number, number, string, number, BigUint64Array, number]>(
      "long syscall(long, long, const char *, long, void *, long)",
    ),
    moveMount: c.settingErrno<[number, number, string, number, string, number]>(
      "long syscall(long, long, const char *, long, const char *, long)",
    ),
    mount: c.settingErrno<[string, string, string | null, number, string | null]>(
      "int mount(const char *, const char *, const char *, unsigned long, const char *)",
    ),
    unshare: c.settingErrno<[number]>("int unshare(int)"),
    setns: c.settingErrno<[number, number]>("int setns(int, int)"),
    mkfifo: c.settingErrno<[string, number]>("int mkfifo(const char *, unsigned int)"),
    socket: c.settingErrno<[number, number, number]>("int socket(int, int, int)"),
    socketpair: c.settingErrno<[number, number, 0, Int32Array]>(
      "int socketpair(int, int, int, void *)",
    ),
    bind: c.settingErrno<[number, Bytes, number]>("int bind(int, void *, unsigned int)"),
    connect: c.settingErrno<[number, Bytes, number]>("int connect(int, void *, unsigned int)"),
    sendmsg: c.settingErrno<[number, object, number]>("long sendmsg(int, Message *, int)"),
    getsockopt: c.settingErrno<[fd: number, level: number, name: number, Bytes, Int32Array]>(
      "int getsockopt(int, int, int, void *, void *)",
    ),
    setsockopt: c.settingErrno<[fd: number, level: number, name: number, Int32Array, number]>(
      "int setsockopt(int, int, int, void *, int)",
    ),
    listen: c.settingErrno<[number, number]>("int listen(int, int)"),
    accept: c.settingErrno<[number, null, null]>("int accept(int, void *, void *)"),
    sendto: c.settingErrno<[number, Bytes, number, 0, Bytes, number]>(
      "long sendto(int, void *, size_t, int, void *, int)",
    ),
  };
}
