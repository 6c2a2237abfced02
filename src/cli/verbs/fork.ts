import type { Command } from "commander";
import type { ForkOptions, Operation } from "../../sdk/index.js";
import type { Context } from "../context.js";
import { type ForkFlags, forkOptions, withDropOptions, withForkOptions } from "../fork-options.js";
import { operationJson } from "../json.js";
import { Progress } from "../progress.js";
import { wholeNumber, word } from "../values.js";

interface Flags extends ForkFlags, Pick<ForkOptions, "requireCow" | "requireMemory"> {
  count: number;
}

export function addForkVerb(program: Command, context: Context): void {
  withDropOptions(withForkOptions(program.command("fork")))
    .description(
      "make new instances that continue from an instance, a snapshot or a template, and print their ids",
    )
    .argument(
      "<source>",
      "an instance, a template, or a snapshot's id, name or INSTANCE/NAME",
      word,
    )
    .option(
      "--count <n>",
      "how many forks to make; with --name they are NAME-1 and so on",
      wholeNumber(1),
      1,
    )
    .option("--require-cow", "fail unless the memory can be shared copy-on-write")
    .option("--require-memory", "fail if the memory cannot be restored, instead of cold booting")
    .action(async (source: string, flags: Flags) => {
      const { count, requireCow, requireMemory } = flags;
      const progress = new Progress(process.stderr, context.json);
      // Each id is printed as soon as its fork runs, so that a later failure hides none.
      function onProgress(operation: Operation): void {
        // The parts of several forks report their own ends.
        if (operation.kind !== "fork_many" || !operation.finishedAt) progress.show(operation);
        if (operation.kind !== "fork" || !operation.finishedAt) return;
        context.print(operationJson(operation), operation.error ? "" : operation.instanceId);
      }
      const options = { ...(await forkOptions(flags)), requireCow, requireMemory, onProgress };
      const barista = await context.client();
      await barista.fork(source, count, options).finally(() => progress.clear());
    });
}
