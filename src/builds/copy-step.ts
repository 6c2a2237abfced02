// COPY and ADD. They read and write only stored images, and run nothing, so they need no sandbox.
import { createReadStream } from "node:fs";
import { open } from "node:fs/promises";
import { posix } from "node:path";
import { pipeline } from "node:stream";
import { createGunzip } from "node:zlib";
import { chompHeredocContent, PatternMatcher, parseHeredoc } from "../core/docker-syntax.js";
import { invalid } from "../core/errors.js";
import type { StoredImage } from "../images/image-store.js";
import { Tree, textOf, treePath } from "../images/tree.js";
import {
  type CopyOptions,
  copyPath,
  findSources,
  hashOfPaths,
  makeFolders,
  ownerIn,
  ROOT,
} from "./copy-files.js";
import { flagValues } from "./dockerfile.js";
import type { Events } from "./stage.js";
import type { StepContext } from "./step.js";
import type { Workshop } from "./workshop.js";

const TAR_MAGIC = { at: 257, text: "ustar" };
const UNSERVED_ARCHIVE = /\.(tar\.(bz2|xz|zst)|tbz2?|txz)$/i;

export async function* copyStep(step: StepContext): Events<StoredImage> {
  const { instruction, workshop, stage, lexer } = step;
  const flag = (name: string) => flagValues(instruction, name, lexer).at(-1);
  if (instruction.args.length < 2) throw invalid("Give at least one source, and a destination.");
  const typed = lexer.processWord(instruction.args.at(-1) ?? "");
  const destination = treePath(posix.resolve("/", stage.config.workdir, typed));
  const patterns = instruction.args
    .slice(0, -1)
    .filter((it) => !parseHeredoc(it))
    .map((it) => lexer.processWord(it));
  const remote = patterns.find((it) => /^(https?:\/\/|git@)/.test(it));
  if (remote)
    throw invalid(`${instruction.name} from the network is not served. Fetch ${remote} with RUN.`);
  const documents = instruction.heredocs.map(({ name, content, chomp, expand }) => {
    const text = chomp ? chompHeredocContent(content) : content;
    return { name, text: expand ? step.documentLexer.processWord(text) : text };
  });
  const [chown, chmod, parents] = [flag("chown"), flag("chmod"), flag("parents")];
  if (chmod !== undefined && !/^[0-7]{1,5}$/.test(chmod))
    throw invalid("--chmod is served only with an octal mode, such as 755.");
  const excluded = flagValues(instruction, "exclude", lexer);

  const { image, isContext } = yield* step.sourceNamed(flag("from"));
  const from = new Tree(image.rootfs);
  const sources: { path: string; pattern: string }[] = [];
  for (const pattern of patterns)
    sources.push(
      ...(await findSources(from, pattern, step.budget, parents === "true")).map((path) => ({
        path,
        pattern,
      })),
    );
  const paths = sources.map(({ path }) => path);
  // A context is a new image whenever any file of it has changed.
  const content = isContext
    ? await hashOfPaths(from, paths, workshop.signal)
    : [image.digest, paths];
  const isIntoFolder = /(^|\/)\.?$/.test(typed) || parents === "true";
  const key = [
    instruction.name,
    content,
    patterns,
    documents,
    destination,
    isIntoFolder,
    chown,
    chmod,
    parents,
    excluded,
  ];

  return yield* workshop.derive(stage.files, key, async (to, signal) => {
    const matcher = new PatternMatcher(excluded);
    const excludes = (path: string) =>
      excluded.length > 0 && step.budget.spendOnFile(() => matcher.matches(path));
    const options: CopyOptions = {
      signal,
      owner: chown === undefined ? undefined : await ownerIn(to, chown),
      mode: chmod === undefined ? undefined : Number.parseInt(chmod, 8),
      excludes,
    };
    const isFolder =
      isIntoFolder || !!(await to.stat(await to.resolve(destination)))?.isDirectory();
    const targetOf = (name: string) => {
      if (isFolder) return `${destination}/${name}`;
      if (sources.length + documents.length === 1) return destination;
      throw invalid("With several sources, the destination must be a folder. End it with a slash.");
    };

    for (const { path, pattern } of sources) {
      const resolved = await from.resolve(path);
      const isDirectory = (await from.stat(resolved))?.isDirectory();
      const own = { ...options, owner: options.owner ?? (isContext ? ROOT : undefined) };
      const archive =
        instruction.name === "ADD" && !isDirectory && (await unpacked(workshop, from, resolved));
      if (archive) await copyPath(new Tree(archive.rootfs), "", to, destination, options);
      else if (parents === "true")
        await copyPath(from, path, to, destination + keptPart(path, pattern), own);
      else if (isDirectory) await copyPath(from, path, to, destination, own);
      else if (!excludes(textOf(posix.basename(path))))
        await copyPath(from, path, to, targetOf(posix.basename(path)), own);
    }
    for (const { name, text } of documents) {
      const target = await to.resolve(targetOf(treePath(name)));
      await makeFolders(to, posix.dirname(target), options.owner);
      await to.write(target, Buffer.from(text), {
        ...ROOT,
        ...options.owner,
        mode: options.mode ?? 0o644,
      });
    }
    await workshop.checkStillThere(image);
  });
}

/** What --parents keeps of a path: all of it, or what follows a `/./` in its pattern. */
function keptPart(path: string, pattern: string): string {
  const [before = "", after] = pattern.split("/./");
  const dropped =
    after === undefined ? 0 : posix.resolve("/", before).split("/").filter(Boolean).length;
  return ["", ...path.split("/").slice(1 + dropped)].join("/");
}

/** The files of a tar archive, which may be gzipped, or nothing for any other file. */
async function unpacked(workshop: Workshop, tree: Tree, path: string) {
  if (UNSERVED_ARCHIVE.test(path))
    throw invalid(
      "ADD unpacks only plain and gzipped tar archives. COPY this one, and unpack it with RUN.",
    );
  if (!(await tree.stat(path))?.isFile()) return undefined;
  const file = await open(tree.at(path));
  const { buffer } = await file.read(Buffer.alloc(2), 0, 2, 0).finally(() => file.close());
  const read = () => {
    const raw = createReadStream(tree.at(path));
    return buffer.readUInt16BE() === 0x1f8b ? pipeline(raw, createGunzip(), () => {}) : raw;
  };
  const [first] = await read()
    .take(1)
    .toArray()
    .catch(() => []);
  const isTar =
    first?.toString("latin1", TAR_MAGIC.at, TAR_MAGIC.at + TAR_MAGIC.text.length) ===
    TAR_MAGIC.text;
  return isTar ? workshop.storeFiles(read()) : undefined;
}
