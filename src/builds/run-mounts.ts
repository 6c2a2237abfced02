// RUN --mount. The step's image gets what is to be mounted, and its result gets back what was there.
import { posix } from "node:path";
import { invalid } from "../core/errors.js";
import type { StoredImage } from "../images/image-store.js";
import { Tree, treePath } from "../images/tree.js";
import { copyPath, findSources, hashOfPaths, makeFolders, ROOT } from "./copy-files.js";
import { flagValues } from "./dockerfile.js";
import type { Events } from "./stage.js";
import type { StepContext } from "./step.js";

export interface RunMount {
  target: string;
  /** Stands for its content in the step's key. */
  key: unknown;
  source?: { image: StoredImage; path: string; isContext: boolean };
  owner: { uid: number; gid: number };
}

export async function* mountsOf(step: StepContext): Events<RunMount[]> {
  const mounts: RunMount[] = [];
  for (const text of flagValues(step.instruction, "mount", step.lexer)) {
    const options = Object.fromEntries(text.split(",").map((pair) => pair.split(/=(.*)/s)));
    const { type = "bind", from, uid = "0", gid = "0" } = options;
    if (!["bind", "cache", "tmpfs"].includes(type)) {
      const advice =
        type === "secret" ? 'Give "barista build" --secret NAME, and use $NAME.' : "Leave it out.";
      throw invalid(`RUN --mount=type=${type} is not served. ${advice}`);
    }
    const given = options.target ?? options.dst ?? options.destination;
    const target = treePath(posix.resolve("/", step.stage.config.workdir, given ?? "/"));
    if (target === "/") throw invalid("A mount needs a target other than /.");
    const owner = { uid: Number(uid), gid: Number(gid) };
    if (type !== "bind") {
      if (type === "cache")
        yield { case: "warning", value: `The cache at ${given} is empty, and is not kept.` };
      mounts.push({ target, owner, key: [target, owner] });
      continue;
    }
    const { image, isContext } = yield* step.sourceNamed(from);
    const tree = new Tree(image.rootfs);
    const [path = ""] = await findSources(tree, options.source ?? options.src ?? "/", step.budget);
    const content = isContext
      ? await hashOfPaths(tree, [path], step.workshop.signal)
      : [image.digest, path];
    mounts.push({ target, owner, source: { image, path, isContext }, key: [target, content] });
  }
  return mounts;
}

export async function addMounts(mounts: RunMount[], to: Tree, signal: AbortSignal): Promise<void> {
  for (const { target, source, owner } of mounts) {
    const resolved = await to.resolve(target);
    if (!resolved) throw invalid("A mount's target is a symlink to /.");
    await to.remove(resolved);
    if (source)
      await copyPath(new Tree(source.image.rootfs), source.path, to, resolved, {
        signal,
        owner: source.isContext ? ROOT : undefined,
      });
    else await makeFolders(to, resolved, owner);
  }
}

export async function removeMounts(
  mounts: RunMount[],
  before: Tree,
  to: Tree,
  signal: AbortSignal,
) {
  for (const { target } of mounts.toReversed()) {
    const [earlier, resolved] = [await before.resolve(target), await to.resolve(target)];
    if (resolved) await to.remove(resolved);
    if (await before.stat(earlier)) await copyPath(before, earlier, to, resolved, { signal });
  }
}
