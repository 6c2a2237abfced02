import type { Stats } from "node:fs";
import { chmod, chown, lstat, readdir, readFile, readlink, rm, writeFile } from "node:fs/promises";
import { hasErrno, invalid } from "../core/errors.js";

const MAX_SYMLINKS = 40;
const MAX_TEXT_BYTES = 16 << 20;

/** A path of a tree has a letter for each byte, since a file's name need not be UTF-8. */
export const treePath = (text: string) => Buffer.from(text).toString("latin1");
export const textOf = (path: string) => Buffer.from(path, "latin1").toString();

/**
 * An image's files, which nothing else changes meanwhile. Its symlinks are hostile, so only `resolve`
 * follows one, and the other methods take paths that have none above their last name.
 */
export class Tree {
  constructor(readonly root: string) {}

  at(path: string): Buffer {
    return Buffer.concat([Buffer.from(`${this.root}/`), Buffer.from(path, "latin1")]);
  }

  stat(path: string): Promise<Stats | undefined> {
    return lstat(this.at(path)).catch((error) =>
      hasErrno(error, "ENOENT", "ENOTDIR") ? undefined : Promise.reject(error),
    );
  }

  async names(folder: string): Promise<string[]> {
    return (await readdir(this.at(folder), "latin1")).sort();
  }

  linkOf(path: string): Promise<string> {
    return readlink(this.at(path), "latin1");
  }

  remove(path: string): Promise<void> {
    return rm(this.at(path), { recursive: true, force: true });
  }

  /** Where a path leads for a process whose root this is. The root itself is "". */
  async resolve(path: string): Promise<string> {
    const ahead = path.split("/").reverse();
    const passed: string[] = [];
    let links = 0;
    for (let name = ahead.pop(); name !== undefined; name = ahead.pop()) {
      if (name === "..") passed.pop();
      if (/^\.{0,2}$/.test(name)) continue;
      const here = ["", ...passed, name].join("/");
      if (!(await this.stat(here))?.isSymbolicLink()) {
        passed.push(name);
        continue;
      }
      if (++links > MAX_SYMLINKS) throw invalid(`The symlinks of "${textOf(path)}" make a loop.`);
      const target = await this.linkOf(here);
      if (target.startsWith("/")) passed.length = 0;
      ahead.push(...target.split("/").reverse());
    }
    return ["", ...passed].join("/");
  }

  /** It follows symlinks, and gives "" for anything but a file of moderate size. */
  async read(path: string): Promise<string> {
    const resolved = await this.resolve(path);
    const found = await this.stat(resolved);
    return found?.isFile() && found.size <= MAX_TEXT_BYTES
      ? readFile(this.at(resolved), "latin1")
      : "";
  }

  /** Makes a new file, since the old one may be a hard link into another image. */
  async write(path: string, content: Buffer, like: Pick<Stats, "mode" | "uid" | "gid">) {
    await this.remove(path);
    await writeFile(this.at(path), content, { flag: "wx" });
    await chown(this.at(path), like.uid, like.gid);
    await chmod(this.at(path), like.mode & 0o7777);
  }
}
