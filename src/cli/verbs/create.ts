import { Command } from "commander";
import { EgressMode } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { CreateOptions } from "../../sdk/index.js";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";
import { type ForkFlags, forkOptions, withDropOptions, withForkOptions } from "../fork-options.js";
import { action } from "../policy-options.js";
import { trailingCommand } from "../trailing-command.js";
import { oneOf, word } from "../values.js";

/** Most flags have the name of the SDK's option. These are the others. */
interface CreateFlags extends Omit<CreateOptions, "entrypoint" | "deadline">, ForkFlags {
  image?: string;
  entrypoint?: string;
  egress?: EgressMode;
}

export const IMAGE = "a reference such as python:3.12, a name from pull --as, or oci:DIR:TAG";
export const COMMAND = "replaces the image's CMD";
const egress = oneOf({
  mediated: EgressMode.ALL,
  "mediated:all": EgressMode.ALL,
  "mediated:http-https-only": EgressMode.HTTP_HTTPS_ONLY,
});

export function addCreateVerbs(program: Command, context: Context): void {
  const run = withDropOptions(withSpecOptions(program.command("run")))
    .description("pull, create and start an instance, wait until it is ready, and print its id")
    .argument("[image]", IMAGE)
    .argument("[command...]", COMMAND)
    .option(
      "--from <template|snapshot>",
      "start from a template or a snapshot, with its memory, instead of an image",
      word,
    )
    .action(async (image: string | undefined, words: string[], { from }: { from?: string }) => {
      if (from !== undefined) return runFrom(run, from, context);
      if (image === undefined) throw new UsageError("Name an image, or give --from TEMPLATE.");
      const spec = await createOptions(trailingCommand(run, words), run.opts());
      const barista = await context.client();
      await context.follow(
        async (options) => (await barista.run(image, { ...spec, ...options })).id,
      );
    });

  const create = withSpecOptions(program.command("create"))
    .description("prepare an instance without starting it, and print its id")
    .argument("[image]", IMAGE)
    .argument("[command...]", COMMAND)
    .option("--image <image>", "the image, as an option instead of an argument")
    .option("--digest <digest>", "the image's sha256: digest, which pins it and skips the pull")
    .option("--instance-id <ulid>", "the id to give it")
    .action(async (first: string | undefined, _words, flags: CreateFlags) => {
      const image = flags.image ?? first;
      if (image === undefined) throw new UsageError("Name an image, as in: barista create IMAGE");
      const command = flags.image ? create.args : trailingCommand(create, create.args.slice(1));
      const spec = await createOptions(command, create.opts());
      const barista = await context.client();
      await context.follow(
        async (options) => (await barista.create(image, { ...spec, ...options })).id,
      );
    });
}

async function runFrom(run: Command, snapshot: string, context: Context): Promise<void> {
  const allowed = withForkOptions(new Command()).options.map(({ long }) => long);
  const fixed = withSpecOptions(new Command()).options.find(
    (option) => !allowed.includes(option.long) && option.attributeName() in run.opts(),
  );
  if (fixed || run.args.length > 0) {
    const what = fixed?.long ?? "the image and the command";
    throw new UsageError(`The template or snapshot of --from decides ${what}. Leave that out.`);
  }
  const settings = await forkOptions(run.opts());
  const barista = await context.client();
  await context.follow(
    async (options) => (await barista.runFrom(snapshot, { ...settings, ...options })).id,
  );
}

export function withSpecOptions(verb: Command): Command {
  return withForkOptions(verb)
    .passThroughOptions()
    .option("-w, --workdir <dir>", "the working folder")
    .option("-u, --user <user[:group]>", "the user to run as, by name or number")
    .option("--entrypoint <program>", "replaces the image's ENTRYPOINT; empty for none")
    .option("--runtime <name>", "the runtime (default: the first that meets the requirements)")
    .option("--require-hardware-isolation", "refuse a runtime that shares the host's kernel")
    .option("--ready-cmd <line>", "the instance is ready while this shell line exits 0")
    .option("--pre-snapshot-cmd <line>", "a shell line to run before its memory is saved")
    .option(
      "--post-restore-cmd <line>",
      "a shell line to run after each resume, checkpoint and fork",
    )
    .option(
      "--idle-action <action>",
      "pause, stop or destroy it when it declares itself idle",
      action,
    )
    .option(
      "--egress <policy>",
      "mediated sends its TCP through the egress proxy, and mediated:http-https-only that to ports 80 and 443",
      egress,
    );
}

export async function createOptions(command: string[], flags: CreateFlags): Promise<CreateOptions> {
  const { entrypoint, egress, deadline: _, ...same } = flags;
  const {
    publish: ports,
    unpublish,
    resetAllowed,
    removeRules,
    ...shared
  } = await forkOptions(flags);
  if (unpublish || resetAllowed || removeRules) {
    throw new UsageError(
      "--unpublish, --reset-allowed and --remove-rule need --from. Leave them out.",
    );
  }
  const options = { ...same, ...shared, ports, mediatedEgress: egress };
  if (entrypoint === undefined) return { ...options, command };
  const whole = entrypoint ? [entrypoint, ...command] : command;
  if (whole.length === 0) throw new UsageError("With an empty --entrypoint, give a command.");
  return { ...options, entrypoint: whole.slice(0, 1), command: whole.slice(1) };
}
