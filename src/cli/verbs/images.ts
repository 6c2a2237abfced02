import type { Command } from "commander";
import type { Context } from "../context.js";

export function addImageVerbs(program: Command, context: Context): void {
  program
    .command("pull")
    .description("fetch an image and print its digest")
    .argument("<image>", "a reference such as python:3.12, or a local form such as oci:DIR:TAG")
    .option("--as <name>", "a further name for the image")
    .action(async (image: string, flags: { as?: string }) => {
      const barista = await context.client();
      await context.follow(async (options) => {
        const { digest } = await barista.pull(image, { ...options, name: flags.as });
        return digest;
      });
    });
}
