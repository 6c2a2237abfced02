import type { Command } from "commander";
import type { Context } from "../context.js";
import { wholeNumber } from "../values.js";

type Mutation = "start" | "stop" | "pause" | "resume" | "destroy";

export function addLifecycleVerbs(program: Command, context: Context): void {
  /** A verb that calls the SDK's method of the same name, with its flags as the options. */
  const verb = (name: Mutation, description: string) =>
    program
      .command(name)
      .description(description)
      .argument("<instance>", "an id or a name")
      .action(async (idOrName: string, flags: object) => {
        const instance = await context.instance(idOrName);
        await context.follow(async (options) => {
          await instance[name]({ ...flags, ...options });
          return "";
        });
      });

  verb("start", "boot an instance afresh, on its disk as it was left");
  verb("stop", "end an instance's workload; the disk stays and the memory does not").option(
    "--grace-seconds <seconds>",
    "the time between SIGTERM and the kill (default: 10)",
    wholeNumber(0),
  );
  verb("pause", "save an instance's memory to disk and release its sandbox").option(
    "--require-memory",
    "refuse, rather than keep only the disk",
  );
  verb("resume", "go on from where an instance was paused").option(
    "--require-memory",
    "refuse, rather than boot afresh",
  );
  verb("destroy", "remove an instance with its memory and its disk");
}
