import type { Command } from "commander";
import type { Context } from "../context.js";
import { templateJson } from "../json.js";
import { forEach, subjectsOf } from "../targets.js";
import { templateTable } from "../text.js";
import { trailingCommand } from "../trailing-command.js";
import { each, pair, word } from "../values.js";
import { COMMAND, createOptions, IMAGE, withSpecOptions } from "./create.js";

export function addTemplateVerbs(program: Command, context: Context): void {
  const template = program
    .command("template")
    .enablePositionalOptions()
    .description("save, list or remove starting points for run --from");

  template
    .command("create")
    .description("save an instance or a snapshot as a template, which no destroy removes")
    .argument("<name>", "up to 63 of a-z, 0-9 and inner dashes", word)
    .argument("<source>", "an instance, or a snapshot's id, name or INSTANCE/NAME", word)
    .option("--replace", "replace a template that has this name")
    .option("-l, --label <key=value>", "set a label; may be repeated", pair)
    .action(async (name: string, source: string, { replace, label: labels }) => {
      const barista = await context.client();
      await context.follow((options) =>
        barista.createTemplate(name, source, { ...options, replace, labels }),
      );
    });

  const build = withSpecOptions(template.command("build"))
    .description(
      "run an image until it is ready, save that as a template, and destroy the instance",
    )
    .argument("<name>", "up to 63 of a-z, 0-9 and inner dashes", word)
    .argument("<image>", IMAGE)
    .argument("[command...]", COMMAND)
    .option("--replace", "replace a template that has this name")
    .action(async (name: string, image: string, words: string[], { replace }) => {
      const spec = await createOptions(trailingCommand(build, words), build.opts());
      const barista = await context.client();
      await context.follow((options) =>
        barista.buildTemplate(name, image, { ...spec, ...options, replace }),
      );
    });

  template
    .command("ls")
    .description("list the templates")
    .action(async () => {
      const templates = await (await context.client()).templates();
      context.print(templates.map(templateJson), templateTable(templates));
    });

  template
    .command("rm")
    .alias("delete")
    .description("remove templates; the instances made from them are not affected")
    .argument("<names...>", "as template ls lists them", each(word))
    .action(async (names: string[]) => {
      const barista = await context.client();
      await forEach(context, subjectsOf(names), ({ given, name }) =>
        context.follow((options) => barista.deleteTemplate(given, options), name),
      );
    });
}
