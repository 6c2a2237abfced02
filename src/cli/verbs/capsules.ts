import { timestampDate } from "@bufbuild/protobuf/wkt";
import type { Command } from "commander";
import { sizeText } from "../../core/texts.js";
import { CapsuleSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Operation } from "../../sdk/index.js";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";
import { jsonOf } from "../json.js";
import { Progress } from "../progress.js";
import { forEach, subjectsOf } from "../targets.js";
import { tableWithProjects } from "../text.js";
import { each, word } from "../values.js";

export function addCapsuleVerbs(program: Command, context: Context): void {
  program
    .command("export")
    .description("write a session to one file, with its memory and all that it needs")
    .argument("<source>", "an instance, a snapshot or a template", word)
    .option("-o, --output <file>", "the file to write (default: stdout)", "-")
    .option("--with-volumes", "add the files of the volumes that it mounts")
    .action(async (source: string, { output, withVolumes }) => {
      if (output === "-" && process.stdout.isTTY)
        throw new UsageError("A capsule is not for a terminal. Give -o FILE.");
      const { capsules } = await context.client();
      if (output !== "-")
        return context.follow((options) =>
          capsules.export(source, output, { ...options, withVolumes }),
        );
      // Nothing else may go to stdout.
      const progress = new Progress(process.stderr, context.json);
      const onProgress = (operation: Operation) => progress.show(operation);
      await capsules
        .export(source, process.stdout, { onProgress, withVolumes })
        .finally(() => progress.clear());
    });

  program
    .command("import")
    .description("make a paused instance of an exported session, and print its id")
    .argument("<file>", "a file from export, or - for stdin")
    .option("--name <name>", "the instance's name (default: the one that it had)", word)
    .option(
      "--trust",
      "vouch for the file: run its programs on the host, and keep what it had open of its host",
    )
    .action(async (file: string, { name, trust }) => {
      const { capsules } = await context.client();
      const from = file === "-" ? process.stdin : file;
      await context.follow(
        async (options) => (await capsules.import(from, { ...options, name, trust })).instanceId,
      );
    });

  const capsule = program
    .command("capsule")
    .description(
      "list or remove the capsules that the node has, as after an export that was cut short",
    );

  capsule
    .command("ls")
    .description("list the capsules")
    .action(async () => {
      const capsules = await (await context.client()).capsules.list();
      const rows = capsules.map(({ capsuleId, totalSizeBytes, createdAt }) => [
        capsuleId,
        sizeText(totalSizeBytes),
        createdAt ? timestampDate(createdAt).toISOString() : "",
      ]);
      context.print(
        capsules.map((it) => jsonOf(CapsuleSchema, it)),
        tableWithProjects(["ID", "SIZE", "CREATED"], rows, capsules),
      );
    });

  capsule
    .command("rm")
    .description("remove capsules")
    .argument("<ids...>", "as capsule ls lists them", each(word))
    .action(async (ids: string[]) => {
      const { capsules } = await context.client();
      await forEach(context, subjectsOf(ids), ({ given, name }) =>
        context.follow((options) => capsules.remove(given, options), name),
      );
    });
}
