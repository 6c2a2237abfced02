import { createRequire } from "node:module";
import { type Bytes, CLibrary } from "../core/c-library.js";
import { bindSpawn } from "../core/posix-spawn.js";

let bound: ReturnType<typeof bind> | undefined;

/** The calls that Node.js lacks. They are bound on first use, since a client needs none of them. */
export function libc() {
  bound ??= bind();
  return bound;
}

function bind() {
  const c = new CLibrary(createRequire(import.meta.url)("koffi"));
  return {
    spawn: bindSpawn(c),
    waitpid: c.settingErrno<[number, Int32Array, number]>("int waitpid(int, void *, int)"),
    setAffinity: c.settingErrno<[number, number, Bytes]>(
      "int sched_setaffinity(int, size_t, void *)",
    ),
    ioctl: c.settingErrno<[number, number, Bytes]>("int ioctl(int, unsigned long, void *)"),
    socket: c.settingErrno<[number, number, number]>("int socket(int, int, int)"),
    socketpair: c.settingErrno<[number, number, 0, Int32Array]>(
      "int socketpair(int, int, int, void *)",
    ),
    bind: c.settingErrno<[number, Bytes, number]>("int bind(int, void *, unsigned int)"),
    listen: c.settingErrno<[number, number]>("int listen(int, int)"),
    sendto: c.settingErrno<[number, Bytes, number, 0, Bytes, number]>(
      "long sendto(int, void *, size_t, int, void *, int)",
    ),
  };
}
