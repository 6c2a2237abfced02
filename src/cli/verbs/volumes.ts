import type { Command } from "commander";
import { sizeText } from "../../core/texts.js";
import { VolumeSchema } from "../../gen/barista/node/v1alpha1/volumes_pb.js";
import type { Context } from "../context.js";
import { jsonOf } from "../json.js";
import { forEach, subjectsOf } from "../targets.js";
import { tableWithProjects } from "../text.js";
import { each, wholeNumber, word } from "../values.js";
import { copy } from "./copy.js";

export function addVolumeVerbs(program: Command, context: Context): void {
  const volume = program
    .command("volume")
    .description("make, fill, list or remove volumes, for run -v");

  volume
    .command("create")
    .description("make an empty volume, which outlives the instances that mount it")
    .argument("<name>", "up to 63 of a-z, 0-9 and inner dashes, dots and underscores", word)
    .option("--size-mib <mib>", "the most that it holds (default: 10240)", wholeNumber(1))
    .action(async (name: string, { sizeMib }) => {
      const barista = await context.client();
      await context.follow((options) => barista.volumes.create(name, { ...options, sizeMib }));
    });

  volume
    .command("ls")
    .description("list the volumes")
    .action(async () => {
      const volumes = await (await context.client()).volumes.list();
      const rows = volumes.map((it) => [
        it.name,
        sizeText(it.sizeMib << 20n),
        String(it.instanceIds.length),
      ]);
      context.print(
        volumes.map((it) => jsonOf(VolumeSchema, it)),
        tableWithProjects(["NAME", "SIZE", "INSTANCES"], rows, volumes),
      );
    });

  volume
    .command("cp")
    .description("copy a file or a folder into a volume, or out of one")
    .argument("<source>", "a local path, or VOLUME:/path; DIR/. copies the contents of DIR")
    .argument("<destination>", "VOLUME:/path, or a local path; an existing folder is copied into")
    .action((source: string, destination: string) =>
      copy(context, "VOLUME", [source, destination], async (name, direction, from, to, options) =>
        (await context.client()).volumes[direction](name, from, to, options),
      ),
    );

  volume
    .command("rm")
    .alias("delete")
    .description("remove volumes that no instance mounts, with their files")
    .argument("<names...>", "as volume ls lists them", each(word))
    .action(async (names: string[]) => {
      const barista = await context.client();
      await forEach(context, subjectsOf(names), ({ given, name }) =>
        context.follow((options) => barista.volumes.remove(given, options), name),
      );
    });
}
