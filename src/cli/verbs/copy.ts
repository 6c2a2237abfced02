import type { Command } from "commander";
import { exitCodeFor } from "../../core/exit-code.js";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";

export function addCopyVerb(program: Command, context: Context): void {
  program
    .command("cp")
    .description(
      "copy a file or a folder into a running instance, or out of a running or stopped one",
    )
    .argument("<source>", "a local path, or INSTANCE:/path; DIR/. copies the contents of DIR")
    .argument("<destination>", "INSTANCE:/path, or a local path; an existing folder is copied into")
    .action(async (source: string, destination: string) => {
      const [from, to] = [placeOf(source), placeOf(destination)];
      const idOrName = from.instance ?? to.instance;
      if (!idOrName || (from.instance && to.instance)) {
        throw new UsageError(
          "Give one side as INSTANCE:/path and the other as a local path. Put ./ before a local name with a colon.",
        );
      }
      const instance = await context.instance(idOrName);
      const interrupted = new AbortController();
      for (const name of ["SIGINT", "SIGTERM", "SIGHUP"] as const) {
        process.once(name, () => {
          interrupted.abort();
          process.exit(exitCodeFor(name));
        });
      }
      const copied = await instance.files[to.instance ? "upload" : "download"](
        from.path,
        to.path,
        interrupted,
      );
      for (const path of copied.skipped) {
        context.note(`Skipped "${path}", which is a pipe, a socket or a device.`);
      }
      context.print({ instance_id: instance.id, ...copied }, "");
    });
}

/** As for scp, a colon after a slash is part of a local path, and an empty path is the working folder. */
function placeOf(text: string): { instance?: string; path: string } {
  if (!text) throw new UsageError("A path is empty. Give . for the working folder.");
  const [, instance, path] = /^([^/:]+):(.*)$/s.exec(text) ?? [];
  return instance ? { instance, path: path || "." } : { path: text };
}
