import type { Command } from "commander";
import { exitCodeFor } from "../../core/exit-code.js";
import type { Context } from "../context.js";
import { eventJson, instanceJson, operationJson } from "../json.js";
import { type TargetFlags, withSelector } from "../targets.js";
import { eventText, instanceTable, instanceText, operationText } from "../text.js";
import { wholeNumber, word } from "../values.js";

export function addInspectVerbs(program: Command, context: Context): void {
  withSelector(program.command("ls"))
    .description("list the instances")
    .option("-a, --all", "destroyed ones too")
    .action(async (flags: TargetFlags & { all?: boolean }) => {
      const barista = await context.client();
      const instances = await barista.list({
        states: flags.all ? [] : undefined,
        labels: flags.label,
      });
      context.print(instances.map(instanceJson), instanceTable(instances));
    });

  program
    .command("get")
    .description("show one instance")
    .argument("<instance>", "an id or a name")
    .action(async (idOrName: string) => {
      const instance = await (await context.instance(idOrName)).get();
      context.print([instanceJson(instance)], instanceText(instance));
    });

  program
    .command("events")
    .description("print events as they happen")
    .option("--instance <instance>", "only those of this instance", word)
    .option(
      "--from-cursor <cursor>",
      "first replay those after this one",
      wholeNumber(0, Number.MAX_SAFE_INTEGER),
    )
    .action(async ({ instance, fromCursor = 0 }: { instance?: string; fromCursor?: number }) => {
      const barista = await context.client();
      process.stdout.once("error", () => process.exit(exitCodeFor("SIGPIPE")));
      const events = await barista.events({ instance, fromCursor: BigInt(fromCursor) });
      for await (const event of events) context.print(eventJson(event), eventText(event));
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
