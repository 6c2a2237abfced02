// An empty file stands in for each held one that is gone, for the moment of the restore. The process then
// holds a deleted file, as it would on Linux.
import { constants, type Stats } from "node:fs";
import {
  type FileHandle,
  lstat,
  lutimes,
  mkdir,
  rename,
  rmdir,
  symlink,
  unlink,
  writeFile,
} from "node:fs/promises";
import pLimit from "p-limit";
import { hasErrno } from "../../../core/errors.js";
import { STAND_IN_SECONDS } from "../../../core/guest-layout.js";
import { newId } from "../../../core/ids.js";
import { readIfPresent, remove, unlessMissing, writeDurably } from "../../../host/files.js";
import { inFolder, openFolderBelow } from "../../../host/open-folder.js";
import type { HeldFile } from "./held-files.js";

const { S_IFMT, S_IFDIR, S_IFLNK } = constants;

interface StandIn extends HeldFile {
  /** Where a file of another kind that has the name is kept meanwhile. */
  aside?: string;
}

/** Opens the top folder of the mount with this number, if that can be reached. */
export type OpenMount = (index: string) => Promise<FileHandle | undefined>;

const bytesOf = (name = "") => Buffer.from(name, "latin1");
const kindOf = (mode: number) => [S_IFDIR, S_IFLNK].find((kind) => kind === (mode & S_IFMT));

/** One restore must not take another's stand-in for the real file, so those with shared folders take turns. */
const inTurn = pLimit(1);
const endsOfTurns = new Map<string, () => void>();
const LONGEST_TURN_MS = 60_000;

export class StandIns {
  constructor(
    /** Lists them before they are made, so that a crash leaves none in a user's folder for good. */
    private readonly listPath: string,
    private readonly openMount: OpenMount,
  ) {}

  /** Returns the files that were gone. */
  async place(held: HeldFile[]): Promise<HeldFile[]> {
    await this.#removeAll();
    const standIns: StandIn[] = [];
    for (const file of held) {
      const found = await this.#at(file, (path) => unlessMissing(lstat(path)));
      if (!found) standIns.push(file);
      else if (kindOf(found.mode) !== kindOf(file.mode))
        standIns.push({ ...file, aside: `.barista-${newId()}` });
    }
    if (standIns.length === 0) {
      this.#endTurn();
      return [];
    }
    await writeDurably(this.listPath, JSON.stringify(standIns));
    for (const { aside, mode, names } of standIns) {
      await this.#at({ names, mode }, async (path, folder) => {
        if (aside) await rename(path, inFolder(folder, aside));
        if (kindOf(mode) === S_IFDIR) return void (await mkdir(path, mode & 0o777));
        if (kindOf(mode) === S_IFLNK) await symlink("gone", path);
        else await writeFile(path, "", { flag: "wx", mode: mode & 0o666 });
        await lutimes(path, STAND_IN_SECONDS, STAND_IN_SECONDS);
      });
    }
    return standIns;
  }

  /** A folder comes after what it has. */
  async placed(): Promise<StandIn[]> {
    return JSON.parse((await readIfPresent(this.listPath)) ?? "[]").toReversed();
  }

  /** Takes them away again, and puts back what they have displaced. */
  clear(): Promise<void> {
    return this.#removeAll().finally(() => this.#endTurn());
  }

  async #removeAll(): Promise<void> {
    for (const standIn of await this.placed()) {
      await this.#at(standIn, async (path, folder) => {
        const aside = standIn.aside && inFolder(folder, standIn.aside);
        if (aside && !(await unlessMissing(lstat(aside)))) return;
        const found = await unlessMissing(lstat(path));
        const isFree = !found || (await removeIfUnused(path, found));
        if (aside && !isFree) await rename(path, inFolder(folder, `${standIn.aside}.written`));
        if (aside) await rename(aside, path);
      });
    }
    await remove(this.listPath);
  }

  /** The turn lasts until there turn out to be no stand-ins, or they are cleared. */
  takeTurn(): Promise<void> {
    this.#endTurn();
    return new Promise((begin) => {
      void inTurn(
        () =>
          new Promise<void>((end) => {
            endsOfTurns.set(this.listPath, end);
            setTimeout(end, LONGEST_TURN_MS).unref();
            begin();
          }),
      );
    });
  }

  #endTurn(): void {
    endsOfTurns.get(this.listPath)?.();
    endsOfTurns.delete(this.listPath);
  }

  /** It does nothing if the file's folder is not there. */
  async #at<T>({ names }: HeldFile, work: (path: Buffer, folder: FileHandle) => Promise<T>) {
    const [index = "", ...rest] = names;
    const top = await this.openMount(index);
    if (!top) return undefined;
    const folder = await openFolderBelow(inFolder(top, "."), rest.slice(0, -1).map(bytesOf))
      .catch((error) =>
        hasErrno(error, "ENOENT", "ENOTDIR", "ELOOP") ? undefined : Promise.reject(error),
      )
      .finally(() => top.close());
    return (
      folder && work(inFolder(folder, bytesOf(rest.at(-1))), folder).finally(() => folder.close())
    );
  }
}

async function removeIfUnused(path: Buffer, found: Stats): Promise<boolean> {
  if (found.isDirectory()) {
    return rmdir(path).then(
      () => true,
      (error) => (hasErrno(error, "ENOTEMPTY") ? false : Promise.reject(error)),
    );
  }
  const isUnused =
    found.mtimeMs === STAND_IN_SECONDS * 1000 && (found.isSymbolicLink() || !found.size);
  if (isUnused) await unlink(path);
  return isUnused;
}
