import type { Command } from "commander";
import { exitCodeFor } from "../../core/exit-code.js";
import type { Copied } from "../../sdk/index.js";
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
    .action((source: string, destination: string) =>
      copy(
        context,
        "INSTANCE",
        [source, destination],
        async (idOrName, direction, from, to, options) => {
          const instance = await context.instance(idOrName);
          return {
            instance_id: instance.id,
            ...(await instance.files[direction](from, to, options)),
          };
        },
      ),
    );
}

type Transfer = (
  remote: string,
  direction: "upload" | "download",
  from: string,
  to: string,
  options: { signal: AbortSignal },
) => Promise<Copied>;

/** Copies between a local path and one that is written as REMOTE:/path. */
export async function copy(
  context: Context,
  kind: string,
  sides: [string, string],
  transfer: Transfer,
) {
  const [from, to] = [placeOf(sides[0]), placeOf(sides[1])];
  const remote = from.remote ?? to.remote;
  if (!remote || (from.remote && to.remote)) {
    throw new UsageError(
      `Give one side as ${kind}:/path and the other as a local path. Put ./ before a local name with a colon.`,
    );
  }
  const interrupted = new AbortController();
  for (const name of ["SIGINT", "SIGTERM", "SIGHUP"] as const) {
    process.once(name, () => {
      interrupted.abort();
      process.exit(exitCodeFor(name));
    });
  }
  const copied = await transfer(
    remote,
    to.remote ? "upload" : "download",
    from.path,
    to.path,
    interrupted,
  );
  for (const path of copied.skipped) {
    context.note(`Skipped "${path}", which is a pipe, a socket or a device.`);
  }
  context.print(copied, "");
}

/** As for scp, a colon after a slash is part of a local path, and an empty path is the working folder. */
function placeOf(text: string): { remote?: string; path: string } {
  if (!text) throw new UsageError("A path is empty. Give . for the working folder.");
  const [, remote, path] = /^([^/:]+):(.*)$/s.exec(text) ?? [];
  return remote ? { remote, path: path || "." } : { path: text };
}
