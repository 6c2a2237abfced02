import type { Command } from "commander";
import type { Context } from "../context.js";
import { download, upload } from "../copy.js";
import { UsageError } from "../failure.js";

export function addCopyVerb(program: Command, context: Context): void {
  program
    .command("cp")
    .description("copy one file into or out of an instance")
    .argument("<source>", "a local path, or INSTANCE:/path")
    .argument("<destination>", "the other of the two; a folder gets the source's name")
    .action(async (source: string, destination: string) => {
      const [from, to] = [placeOf(source), placeOf(destination)];
      const idOrName = from.instance ?? to.instance;
      if (!idOrName || (from.instance && to.instance)) {
        throw new UsageError(
          "Give one side as INSTANCE:/path and the other as a local path. Put ./ before a local name with a colon.",
        );
      }
      const instance = await context.instance(idOrName);
      const { path, bytes } = await (to.instance ? upload : download)(instance, from.path, to.path);
      context.print({ instance_id: instance.id, path, bytes }, "");
    });
}

/** As for scp, a colon after a slash is part of a local path, and no path is the working folder. */
function placeOf(text: string): { instance?: string; path: string } {
  if (!text) throw new UsageError("A path is empty. Give . for the working folder.");
  const [, instance, path] = /^([^/:]+):(.*)$/s.exec(text) ?? [];
  return instance ? { instance, path: path || "." } : { path: text };
}
