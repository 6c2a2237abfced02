import type { Command } from "commander";
import { exitCodeFor } from "../../core/exit-code.js";
import { EventSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Context } from "../context.js";
import { instanceJson, jsonOf, operationJson } from "../json.js";
import { findTargets, forEach, type TargetFlags, withSelector, withTargets } from "../targets.js";
import { eventText, instanceTable, instanceText, operationText } from "../text.js";
import { wholeNumber, word } from "../values.js";

export function addInspectVerbs(program: Command, context: Context): void {
  withSelector(program.command("ls"))
    .description("list the instances")
    .option("-a, --all", "include destroyed instances")
    .action(async (flags: TargetFlags & { all?: boolean }) => {
      const barista = await context.client();
      const instances = await barista.list({
        states: flags.all ? [] : undefined,
        labels: flags.label,
      });
      context.print(instances.map(instanceJson), instanceTable(instances));
    });

  withTargets(program.command("get"))
    .description("show an instance's state, command and settings")
    .action(async (names: string[], flags: TargetFlags) => {
      const targets = await findTargets(context, names, flags);
      const found = await forEach(context, targets, ({ instance }) => instance.get());
      if (found.length > 0 || flags.label)
        context.print(found.map(instanceJson), found.map(instanceText).join("\n\n"));
    });

  program
    .command("events")
    .description("print events as they happen")
    .option("--instance <instance>", "only those of this instance", word)
    .option(
      "--from-cursor <cursor>",
      "first replay the events after this cursor; 0 replays all that the node has",
      wholeNumber(0, Number.MAX_SAFE_INTEGER),
    )
    .action(async ({ instance, fromCursor }: { instance?: string; fromCursor?: number }) => {
      const barista = await context.client();
      process.stdout.once("error", () => process.exit(exitCodeFor("SIGPIPE")));
      const cursor = fromCursor === undefined ? undefined : BigInt(fromCursor);
      const events = await barista.events({ instance, fromCursor: cursor });
      for await (const event of events) context.print(jsonOf(EventSchema, event), eventText(event));
    });

  program
    .command("operation")
    .description("show an operation with its steps")
    .argument("<op-id>")
    .action(async (opId: string) => {
      const operation = await (await context.client()).operation(opId);
      context.print(operationJson(operation), operationText(operation));
    });
}
