// Node's own spawn forks, and so stops the event loop while all its page tables are copied.
import { constants } from "node:fs";
import type { Bytes, CLibrary } from "./c-library.js";

const SETSIGDEF = 0x04;
const SETSIGMASK = 0x08;
const SETSID = 0x80;
/** More than the size of any of the C library's opaque spawn structures. */
const OPAQUE_BYTES = 512;

type Strings = (string | null)[];

export interface Program {
  path: string;
  argv: string[];
  env: Record<string, string | undefined>;
  cwd?: string;
  /** What the child gets under each number: a descriptor of ours, or a path to open. */
  descriptors: Iterable<[number, number | string]>;
  isSessionLeader: boolean;
}

/** Gives a function that starts a program and returns its process id. Its caller must reap it. */
export function bindSpawn(c: CLibrary): (program: Program) => number {
  const spawn = c.returningErrno<[Int32Array, string, Bytes, Bytes, Strings, Strings]>(
    "int posix_spawn(void *, const char *, void *, void *, const char **, const char **)",
  );
  const attribute = (name: string) => c.returningErrno(`int posix_spawnattr_${name}`);
  const action = (name: string) => c.returningErrno(`int posix_spawn_file_actions_${name}`);
  const setFlags = attribute("setflags(void *, short)");
  const init = action("init(void *)");
  const destroy = action("destroy(void *)");
  const addDup2 = action("adddup2(void *, int, int)");
  const addOpen = action("addopen(void *, int, const char *, int, unsigned int)");
  const addChdir = action("addchdir_np(void *, const char *)");

  // The mask starts out empty. Every signal is reset, because Node.js ignores some, such as SIGPIPE.
  const attributes = Buffer.alloc(OPAQUE_BYTES);
  attribute("init(void *)")(attributes);
  attribute("setsigdefault(void *, void *)")(attributes, Buffer.alloc(OPAQUE_BYTES, 0xff));

  return ({ path, argv, env, cwd, descriptors, isSessionLeader }) => {
    const variables = Object.entries(env).flatMap(([name, value]) =>
      value === undefined ? [] : [`${name}=${value}`],
    );
    const pid = new Int32Array(1);
    const actions = Buffer.alloc(OPAQUE_BYTES);
    setFlags(attributes, SETSIGDEF | SETSIGMASK | (isSessionLeader ? SETSID : 0));
    init(actions);
    try {
      for (const [number, source] of descriptors) {
        if (typeof source === "string") addOpen(actions, number, source, constants.O_RDWR, 0);
        else addDup2(actions, source, number);
      }
      if (cwd) addChdir(actions, cwd);
      spawn(pid, path, actions, attributes, [...argv, null], [...variables, null]);
      return pid[0] ?? 0;
    } finally {
      destroy(actions);
    }
  };
}
