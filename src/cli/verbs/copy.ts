import type { Command } from "commander";
import type { Context } from "../context.js";
import { download } from "../download.js";
import { UsageError } from "../failure.js";
import { upload } from "../upload.js";

export function addCopyVerb(program: Command, context: Context): void {
  program
    .command("cp")
    .description("copy a file or a folder into or out of an instance")
    .argument("<source>", "a local path, or INSTANCE:/path; DIR/. is what DIR holds")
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
      const copied = await (to.instance ? upload : download)(instance, from.path, to.path);
      for (const path of copied.skipped) {
        context.note(`Skipped "${path}", which is a pipe, a socket or a device.`);
      }
      context.print({ instance_id: instance.id, ...copied }, "");
    });
}

/** As for scp, a colon after a slash is part of a local path, and no path is the working folder. */
function placeOf(text: string): { instance?: string; path: string } {
  if (!text) throw new UsageError("A path is empty. Give . for the working folder.");
  const [, instance, path] = /^([^/:]+):(.*)$/s.exec(text) ?? [];
  return instance ? { instance, path: path || "." } : { path: text };
}
