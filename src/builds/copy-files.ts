// Copies files from one image's tree into another's, as COPY does.
import { createHash } from "node:crypto";
import { constants, type Stats } from "node:fs";
import { chmod, copyFile, lchown, link, lutimes, mkdir, open, symlink } from "node:fs/promises";
import { posix } from "node:path";
import { PatternMatcher } from "../core/docker-syntax.js";
import { invalid } from "../core/errors.js";
import { libc } from "../host/libc.js";
import { run } from "../host/programs.js";
import { hashOfFile } from "../images/layout.js";
import { type Tree, textOf, treePath } from "../images/tree.js";
import type { TimeBudget } from "./time-budget.js";

export interface Owner {
  uid: number;
  gid: number;
}

const LARGE_BYTES = 4 << 20;
const COPY_TIMEOUT_MS = 3_600_000;

export const ROOT: Owner = { uid: 0, gid: 0 };

export interface CopyOptions {
  signal: AbortSignal;
  /** These two replace the files' own. */
  owner?: Owner;
  mode?: number;
  /** It gets a path below the source. */
  excludes?(path: string): boolean;
}

/**
 * The paths that a source of COPY stands for. One without wildcards must be there. As in Docker, `**` stands
 * for any number of folders only if `isDeep`.
 */
export async function findSources(
  tree: Tree,
  pattern: string,
  budget: TimeBudget,
  isDeep = false,
): Promise<string[]> {
  let paths = [""];
  for (const part of posix.resolve("/", pattern).split("/").filter(Boolean)) {
    if (isDeep && part === "**") {
      paths = await withFoldersBelow(tree, paths);
      continue;
    }
    // The letter keeps a first `!` or `#` from meaning what it does in .dockerignore.
    const matcher = /[*?[]/.test(part) ? new PatternMatcher([`x${part}`]) : undefined;
    const found: string[] = [];
    for (const path of paths) {
      const folder = await tree.resolve(path);
      const names = (await tree.stat(folder))?.isDirectory() ? await tree.names(folder) : [];
      const matching = () =>
        names.filter((name) => name === treePath(part) || matcher?.matches(`x${textOf(name)}`));
      for (const name of matcher ? budget.spendOnFile(matching) : matching())
        found.push(`${path}/${name}`);
    }
    paths = found;
  }
  if (paths.length > 0 || /[*?[]/.test(pattern)) return paths;
  throw invalid(`There is no "${pattern}" to copy. Check the path, and .dockerignore.`);
}

async function withFoldersBelow(tree: Tree, paths: string[]): Promise<string[]> {
  // The loop comes to what it adds, too.
  const found = new Set(paths);
  for (const path of found) {
    const folder = await tree.resolve(path);
    if (!(await tree.stat(folder))?.isDirectory()) continue;
    for (const name of await tree.names(folder))
      if ((await tree.stat(`${folder}/${name}`))?.isDirectory()) found.add(`${path}/${name}`);
  }
  return [...found];
}

/** It changes with the names, the modes and the content of what is there, and not with the times. */
export async function hashOfPaths(
  tree: Tree,
  paths: string[],
  signal: AbortSignal,
): Promise<string> {
  const hash = createHash("sha256");
  async function add(path: string): Promise<void> {
    signal.throwIfAborted();
    const found = await tree.stat(path);
    const content = found?.isFile()
      ? await hashOfFile(tree.at(path))
      : found?.isSymbolicLink() && (await tree.linkOf(path));
    hash.update(JSON.stringify([path, found?.mode, content]));
    if (found?.isDirectory())
      for (const name of await tree.names(path)) await add(`${path}/${name}`);
  }
  for (const path of paths) await add(await tree.resolve(path));
  return hash.update(JSON.stringify(paths)).digest("hex");
}

/** Makes a folder and those above it, and gives its path without symlinks. */
export async function makeFolders(tree: Tree, path: string, owner = ROOT): Promise<string> {
  const resolved = await tree.resolve(path);
  let here = "";
  for (const name of resolved.split("/").slice(1)) {
    here += `/${name}`;
    const found = await tree.stat(here);
    if (found?.isDirectory()) continue;
    if (found) throw invalid(`"${textOf(here)}" is a file, where a folder is needed.`);
    await mkdir(tree.at(here));
    await lchown(tree.at(here), owner.uid, owner.gid);
    await chmod(tree.at(here), 0o755);
  }
  return resolved;
}

/** Copies a file to `destination` itself, or what a folder holds into it. */
export async function copyPath(
  from: Tree,
  source: string,
  to: Tree,
  destination: string,
  options: CopyOptions,
) {
  const top = await from.resolve(source);
  const copies = new Map<number, string>();

  async function copy(path: string, target: string): Promise<void> {
    options.signal.throwIfAborted();
    const found = await from.stat(path);
    if (!found) throw invalid(`"${textOf(source)}" is a symlink that leads nowhere.`);
    if (found.isDirectory()) return copyFolder(path, target, found);
    if ((await to.stat(target))?.isDirectory())
      throw invalid(`"${textOf(target)}" is a folder, which a file cannot replace.`);
    await to.remove(target);
    if (!found.isFile() && !found.isSymbolicLink()) return link(from.at(path), to.at(target));
    // Files that are hard links to each other stay so.
    const twin = copies.get(found.ino);
    if (twin && (await to.stat(twin))) return link(to.at(twin), to.at(target));
    copies.set(found.ino, target);
    if (found.isFile()) await copyContent(from.at(path), to.at(target), found, options);
    else await symlink(Buffer.from(await from.linkOf(path), "latin1"), to.at(target));
    await giveAttributes(target, found);
  }

  async function copyFolder(path: string, target: string, found: Stats): Promise<void> {
    // A symlink to a folder, as /bin often is, stays and is copied through.
    const there = await to.stat(await to.resolve(target));
    if (!there?.isDirectory() && path !== top) await to.remove(target);
    const folder = await makeFolders(to, target, options.owner);
    for (const name of await from.names(path)) {
      const below = textOf(`${path}/${name}`.slice(top.length + 1));
      if (!options.excludes?.(below)) await copy(`${path}/${name}`, `${folder}/${name}`);
    }
    if (path === top ? !there && top !== "" : folder === target)
      await giveAttributes(folder, found);
  }

  async function giveAttributes(target: string, found: Stats): Promise<void> {
    const { uid, gid } = options.owner ?? found;
    const now = await to.stat(target);
    // Any chown takes a file's capabilities away.
    if (now?.uid !== uid || now.gid !== gid) await lchown(to.at(target), uid, gid);
    if (!found.isSymbolicLink()) await chmod(to.at(target), options.mode ?? found.mode & 0o7777);
    await lutimes(to.at(target), found.atime, found.mtime);
  }

  const target = await to.resolve(destination);
  await makeFolders(to, posix.dirname(target || "/"), options.owner);
  await copy(top, target);
}

/** cp keeps holes and extended attributes, and can be stopped, but starting it costs more than a small file. */
async function copyContent(from: Buffer, to: Buffer, found: Stats, { owner, signal }: CopyOptions) {
  const hasAttributes =
    libc().attributeNamesBytes(Buffer.concat([from, Buffer.alloc(1)]), null, 0) > 0;
  if (found.size < LARGE_BYTES && !hasAttributes)
    return copyFile(from, to, constants.COPYFILE_FICLONE);
  const files = [await open(from)];
  try {
    files.push(await open(to, "wx"));
    const { uid, gid } = owner ?? found;
    await lchown(to, uid, gid);
    // A name need not be UTF-8, and an argument must be.
    const paths = files.map(({ fd }) => `/proc/${process.pid}/fd/${fd}`);
    await run("cp", ["--reflink=auto", "--preserve=xattr", ...paths], {
      signal,
      timeoutMs: COPY_TIMEOUT_MS,
    });
  } finally {
    await Promise.all(files.map((it) => it.close()));
  }
}

/** Looks USER or USER:GROUP up in an image. Without a group, the user's number stands for one too. */
export async function ownerIn(tree: Tree, spec: string): Promise<Owner> {
  async function entryOf(name: string, file: string): Promise<string[]> {
    const entries = (await tree.read(file)).split("\n").map((line) => line.split(":"));
    const entry = entries.find(([first]) => first === treePath(name));
    if (entry) return entry.slice(2);
    if (/^\d{1,9}$/.test(name)) return [name];
    if (name === "root") return ["0"];
    throw invalid(`The image's ${file} has no "${name}". Add it first, or give a number.`);
  }
  const [user, group] = spec.split(":");
  const [uid, ownGid = uid] = await entryOf(user || "0", "/etc/passwd");
  const [gid = ownGid] = group ? await entryOf(group, "/etc/group") : [];
  return { uid: Number(uid), gid: Number(gid) };
}
