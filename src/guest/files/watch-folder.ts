import { Code } from "@connectrpc/connect";
import { hasErrno, notFound } from "../../core/errors.js";
import type { WatchPathRequest } from "../../gen/barista/guest/v1alpha1/folders_pb.js";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { PathChangeKind as Kind } from "../../gen/barista/types/v1alpha1/types_pb.js";
import { statusError } from "../errors.js";
import { IN, Inotify, type InotifyEvent } from "./inotify.js";
import { ENTRIES_PER_MESSAGE } from "./list-folder.js";
import { absolutePath, fileError, requireFolder } from "./paths.js";
import { below, bytesOf, joined, unlessGone, walk } from "./walk.js";
import { DRAFT_NAME } from "./write-file.js";

const MAX_FOLDERS = 50_000;
const KINDS = new Map([
  [IN.CREATE, Kind.CREATED],
  [IN.MODIFY, Kind.WRITTEN],
  [IN.DELETE, Kind.REMOVED],
  [IN.MOVED_FROM, Kind.MOVED_FROM],
  [IN.MOVED_TO, Kind.MOVED_TO],
  [IN.ATTRIB, Kind.ATTRIBUTES],
]);
const CHANGES = [...KINDS.keys()].reduce((mask, bit) => mask | bit);
const MASK = CHANGES | IN.MOVE_SELF | IN.ONLYDIR | IN.DONT_FOLLOW | IN.EXCL_UNLINK;

export interface Change {
  kind: Kind;
  path?: Buffer;
  isDir?: boolean;
}

export async function* watchFolder(
  instance: Bootstrap,
  { path, recursive }: WatchPathRequest,
  closed: AbortSignal,
): AsyncGenerator<{ changes: Change[] }> {
  const root = absolutePath(instance, path);
  try {
    // Lost events may have told of new folders, so after an overflow the watch is set up afresh.
    for (let opening: Change[] = []; ; opening = [{ kind: Kind.OVERFLOW }]) {
      requireFolder(root);
      const inotify = new Inotify(closed);
      try {
        const tree = new WatchedTree(inotify, root, recursive, closed);
        for await (const _existing of tree.add(""));
        yield { changes: opening };
        yield* tree.changesUntilOverflow();
      } finally {
        inotify.close();
      }
    }
  } catch (error) {
    throw hasErrno(error, "ENOSPC", "EMFILE") ? tooMany(root) : fileError("watch", root, error);
  }
}

class WatchedTree {
  /** The path of each watched folder, by the number of its watch. */
  readonly #folders = new Map<number, string>();
  /** An upload whose draft has just been renamed. */
  #upload: { cookie: number; isNew: boolean } | undefined;

  constructor(
    private readonly inotify: Inotify,
    private readonly root: string,
    private readonly recursive: boolean,
    private readonly closed: AbortSignal,
  ) {}

  /** Watches each folder before it reads it, so that no change is missed. */
  async *add(folder: string): AsyncGenerator<Change> {
    this.#watch(folder);
    if (!this.recursive) return;
    for await (const { path, isDir, leaving } of walk(this.root, folder, Infinity, this.closed)) {
      if (leaving || DRAFT_NAME.test(path.slice(path.lastIndexOf("/") + 1))) continue;
      if (isDir) this.#watch(path);
      yield { kind: Kind.CREATED, path: bytesOf(path), isDir };
    }
  }

  async *changesUntilOverflow(): AsyncGenerator<{ changes: Change[] }> {
    for (;;) {
      const changes: Change[] = [];
      let isGone = false;
      for (const event of await this.inotify.next()) {
        if (event.mask & IN.Q_OVERFLOW) return;
        const isRoot = this.#folders.get(event.watch) === "";
        isGone ||= isRoot && (event.mask & (IN.IGNORED | IN.MOVE_SELF)) !== 0;
        for await (const change of isGone ? [] : this.#changesFor(event)) {
          if (changes.push(change) === ENTRIES_PER_MESSAGE) yield { changes: changes.splice(0) };
        }
      }
      if (changes.length > 0) yield { changes };
      if (isGone) throw notFound(`"${this.root}" was removed or moved, which ends its watch.`);
    }
  }

  async *#changesFor({ watch, mask, cookie, name }: InotifyEvent): AsyncGenerator<Change> {
    if (mask & IN.IGNORED) this.#folders.delete(watch);
    const folder = this.#folders.get(watch);
    const kind = KINDS.get(mask & CHANGES);
    if (folder === undefined || !name || !kind) return;
    const path = joined(folder, name);
    const change = { kind, path: bytesOf(path), isDir: (mask & IN.ISDIR) !== 0 };

    // An upload is reported as the write that its client asked for, and its draft not at all.
    const draft = DRAFT_NAME.exec(name);
    if (draft) {
      if (kind === Kind.MOVED_FROM) this.#upload = { cookie, isNew: draft[1] === "new" };
    } else if (kind === Kind.MOVED_TO && cookie === this.#upload?.cookie) {
      if (this.#upload.isNew) yield { ...change, kind: Kind.CREATED };
      yield { ...change, kind: Kind.WRITTEN };
    } else {
      yield change;
      if (!this.recursive || !change.isDir) return;
      if (kind === Kind.MOVED_FROM) this.#forget(path);
      if (kind === Kind.CREATED || kind === Kind.MOVED_TO) yield* this.add(path);
    }
  }

  #watch(folder: string): void {
    if (this.#folders.size >= MAX_FOLDERS) throw tooMany(this.root);
    const add = () => this.inotify.add(below(this.root, folder), MASK);
    const watch = folder ? unlessGone(add) : add();
    if (watch !== undefined) this.#folders.set(watch, folder);
    // No event tells that a folder above the root has moved.
    else requireFolder(this.root);
  }

  #forget(moved: string): void {
    const prefix = `${moved}/`;
    for (const [watch, folder] of this.#folders) {
      if (folder !== moved && !folder.startsWith(prefix)) continue;
      this.inotify.remove(watch);
      this.#folders.delete(watch);
    }
  }
}

function tooMany(root: string) {
  const message = `Cannot watch "${root}": it has more than ${MAX_FOLDERS} folders, or the instance has no watches left. Watch fewer folders.`;
  return statusError(Code.ResourceExhausted, message);
}
