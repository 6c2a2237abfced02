import type { Command } from "commander";
import { printable } from "../../core/printable.js";
import { sizeText } from "../../core/texts.js";
import type { Image, Removed } from "../../gen/barista/node/v1alpha1/images_pb.js";
import { ImageSchema } from "../../gen/barista/node/v1alpha1/images_pb.js";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";
import { jsonOf } from "../json.js";
import { table } from "../text.js";

export function addImageVerbs(program: Command, context: Context): void {
  program
    .command("pull")
    .description("fetch an image and print its digest")
    .argument("<image>", "a reference such as python:3.12, or a local form such as oci:DIR:TAG")
    .option("--as <name>", "also give the image this name")
    .option(
      "--on-node",
      "over TCP, read a local form on the node's host instead of sending it from here",
    )
    .action(async (image: string, flags: { as?: string; onNode?: boolean }) => {
      const barista = await context.client();
      await context.follow(async (options) => {
        const { digest } = await barista.pull(image, {
          ...options,
          name: flags.as,
          onNode: flags.onNode,
        });
        return digest;
      });
    });

  program
    .command("images")
    .description("list the images that the node has")
    .action(async () => {
      const images = await (await context.client()).images();
      context.print(
        images.map((it) => jsonOf(ImageSchema, it)),
        imageTable(images),
      );
    });

  program
    .command("rmi")
    .description("remove an image that nothing needs, or one of its several names")
    .argument("[image]", "a name, a reference or a digest, as 'barista images' lists them")
    .option("--build-cache", "remove the project's build cache instead")
    .action(async (image: string | undefined, { buildCache = false }) => {
      if ((image !== undefined) === buildCache)
        throw new UsageError("Give either an image or --build-cache.");
      const barista = await context.client();
      await context.follow((options) =>
        (image === undefined
          ? barista.removeBuildCache(options)
          : barista.removeImage(image, options)
        ).then(removedText),
      );
    });

  program
    .command("gc")
    .description(
      "compact the snapshots, and remove the pages and unnamed images that nothing needs",
    )
    .option("-a, --all", "also remove unused images that have a name")
    .action(async ({ all }: { all?: boolean }) => {
      const barista = await context.client();
      await context.follow((options) =>
        barista.collectGarbage({ ...options, all }).then(removedText),
      );
    });
}

function imageTable(images: Image[]): string {
  const rows = images.map(({ digest, sizeBytes, instanceIds, names }) => [
    digest.replace("sha256:", "").slice(0, 12),
    sizeText(sizeBytes),
    String(instanceIds.length),
    names.join(", ") || "-",
  ]);
  return table([["DIGEST", "SIZE", "INSTANCES", "NAMES"], ...rows]);
}

function removedText({ imageNames, images, compactedSnapshots, snapshotBytes }: Removed): string {
  const freedBytes = images.reduce((sum, { sizeBytes }) => sum + sizeBytes, snapshotBytes);
  const snapshots = `${compactedSnapshots} ${compactedSnapshots === 1 ? "snapshot" : "snapshots"}`;
  const lines = [
    ...imageNames.map((name) => `Removed the name ${name}`),
    ...images.map(({ digest }) => `Removed the image ${digest}`),
    ...(compactedSnapshots > 0 ? [`Compacted ${snapshots}`] : []),
    `Freed ${sizeText(freedBytes)}`,
  ];
  return printable(lines.join("\n"));
}
