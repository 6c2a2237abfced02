import { buffer } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { legacyHookDecode } from "@exodus/bytes/encoding-lite.js";
import { type Command, Option } from "commander";
import { printable } from "../../core/printable.js";
import { RECIPES } from "../../core/recipes.js";
import type { BuildEvent, BuildOptions } from "../../sdk/index.js";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";
import { type NetworkFlags, networkOptions, withNetworkOptions } from "../network-options.js";
import { sizeOptions, withSizeOptions } from "../size-options.js";
import { variable, word } from "../values.js";

/** This module is bundled into a chunk in dist/. */
const RECIPES_DIR = new URL("../../recipes/", import.meta.url);

interface BuildFlags
  extends NetworkFlags,
    Pick<BuildOptions, "file" | "target" | "pull" | "vcpu" | "memMib" | "diskMib"> {
  tag?: string;
  recipe?: string;
  buildArg?: Record<string, string>;
  cache: boolean;
}

export function addBuildVerbs(program: Command, context: Context): void {
  withSizeOptions(withNetworkOptions(program.command("build")))
    .description("build an image from a Dockerfile, and print its digest")
    .argument("[dir]", "the context: the folder whose files COPY reads")
    .option("-t, --tag <name>", "the name to give the image", word)
    .addOption(
      new Option(
        "--recipe <name>",
        "build one of the templates that E2B's SDKs ask for, under its name",
      ).choices(RECIPES),
    )
    .option("-f, --file <file>", "the Dockerfile, or - for stdin (default: DIR/Dockerfile)")
    .option("--build-arg <key=value>", "set an ARG; may be repeated", variable)
    .option("--target <stage>", "the stage to build (default: the last)", word)
    .option("--no-cache", "run every step again")
    .option("--pull", "ask the registries for each FROM, although the node has the image")
    .action(async (given: string | undefined, flags: BuildFlags) => {
      const { recipe, tag: name = recipe } = flags;
      const folder = recipe ? fileURLToPath(new URL(recipe, RECIPES_DIR)) : given;
      if (!name || !folder || (recipe && given))
        throw new UsageError('Give a name and a folder, as in "build -t app .", or --recipe.');
      const { file, buildArg: buildArgs, target, pull } = flags;
      const text =
        file === "-" ? { dockerfile: legacyHookDecode(await buffer(process.stdin)) } : { file };
      const { digest } = await (await context.client()).build(folder, {
        ...{ name, buildArgs, target, pull, ...text, noCache: !flags.cache },
        ...networkOptions(flags),
        ...sizeOptions(flags),
        onEvent: (event) => show(context, event),
      });
      context.print({ name, digest }, digest);
    });

  program
    .command("commit")
    .description("make an image of an instance's files, and print its digest")
    .argument("<instance>", "an instance, a snapshot or a template", word)
    .argument("<name>", "the name to give the image", word)
    .action(async (source: string, name: string) => {
      const barista = await context.client();
      await context.follow(async (options) => (await barista.commit(source, name, options)).digest);
    });

  program
    .command("push")
    .description("send an image to a registry, and print its digest there")
    .argument("<image>", "a name, as 'barista images' lists them", word)
    .argument(
      "[destination]",
      "a reference such as registry.example.com/team/agent:2 (default: the name)",
    )
    .action(async (image: string, destination?: string) => {
      const barista = await context.client();
      await context.follow(
        async (options) => (await barista.push(image, { ...options, destination })).digest,
      );
    });
}

/** The log goes to stderr, and under `--json` it has an object on each line. */
function show({ json }: Context, { case: kind, value }: BuildEvent): void {
  const say = (object: object, text: string | Uint8Array) =>
    process.stderr.write(json ? `${JSON.stringify(object)}\n` : text);
  if (kind === "step") say({ line: value.line, step: value.text }, `=> ${printable(value.text)}\n`);
  if (kind === "cached") say({ cached: true }, "   cached\n");
  if (kind === "warning") say({ warning: value }, `   warning: ${printable(value)}\n`);
  if (kind === "output") say({ output: Buffer.from(value).toString() }, value);
}
