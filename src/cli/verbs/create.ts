import type { Command } from "commander";
import { EgressMode } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { CreateOptions } from "../../sdk/index.js";
import type { Context } from "../context.js";
import { type EnvFlags, environmentOf, withEnvOptions } from "../env-file.js";
import { UsageError } from "../failure.js";
import { action, type PolicyFlags, policyOptions, withPolicyOptions } from "../policy-options.js";
import { trailingCommand } from "../trailing-command.js";
import { each, oneOf, pair, wholeNumber } from "../values.js";

/** Most flags have the name of the SDK's option. These are the others. */
interface CreateFlags
  extends Omit<CreateOptions, "entrypoint" | "deadline">,
    PolicyFlags,
    EnvFlags {
  image?: string;
  entrypoint?: string;
  label?: Record<string, string>;
  allowHost?: number[];
  allowNet?: string[];
  egress?: EgressMode;
}

const IMAGE = "a reference such as python:3.12, a name from pull --as, or oci:DIR:TAG";
const COMMAND = "in place of the image's CMD";
const network = oneOf({ default: "default", none: "none" });
const egress = oneOf({
  mediated: EgressMode.ALL,
  "mediated:all": EgressMode.ALL,
  "mediated:http-https-only": EgressMode.HTTP_HTTPS_ONLY,
});

export function addCreateVerbs(program: Command, context: Context): void {
  const run = withSpecOptions(program.command("run"))
    .description("pull, create and start an instance, wait until it is ready, and print its id")
    .argument("<image>", IMAGE)
    .argument("[command...]", COMMAND)
    .action(async (image: string, words: string[]) => {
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
    .option("--image <image>", "in place of the argument")
    .option("--digest <digest>", "the image's sha256: digest, which saves the pull")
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

function withSpecOptions(verb: Command): Command {
  return withEnvOptions(withPolicyOptions(verb))
    .passThroughOptions()
    .option("-l, --label <key=value>", "a label; may be repeated", pair)
    .option("-w, --workdir <dir>", "the working folder")
    .option("-u, --user <user[:group]>", "by name or number")
    .option("--entrypoint <program>", "in place of the image's ENTRYPOINT; empty for none")
    .option("--vcpu <count>", "processors", wholeNumber(0))
    .option("--mem-mib <mib>", "memory", wholeNumber(0))
    .option("--disk-mib <mib>", "space for what it writes", wholeNumber(0))
    .option("--runtime <name>", "the runtime (default: the first that can serve it)")
    .option("--require-hardware-isolation", "refuse a runtime that shares the host's kernel")
    .option("--ready-cmd <line>", "the instance is ready while this shell line exits 0")
    .option("--pre-snapshot-cmd <line>", "a shell line to run before its memory is saved")
    .option("--post-restore-cmd <line>", "a shell line to run when it goes on after that")
    .option("--idle-action <action>", "for a node that takes idle declarations", action)
    .option("--egress <policy>", "for a runtime that can mediate egress", egress)
    .option("--network <mode>", "none closes the internet and DNS", network)
    .option(
      "--allow-net <cidr>",
      "open this IPv4 range or address to it; may be repeated",
      each(String),
    )
    .option(
      "--allow-host <port>",
      "open this loopback port to it as host.barista.internal:PORT; may be repeated",
      each(wholeNumber(1, 65535)),
    );
}

async function createOptions(command: string[], flags: CreateFlags): Promise<CreateOptions> {
  const {
    entrypoint,
    label,
    allowHost,
    allowNet,
    egress,
    env,
    envFile,
    deadline: _,
    ...same
  } = flags;
  const renamed = {
    labels: label,
    allowHostPorts: allowHost,
    allowNets: allowNet,
    mediatedEgress: egress,
  };
  const options = {
    ...same,
    ...renamed,
    ...policyOptions(flags),
    env: await environmentOf({ env, envFile }),
  };
  if (entrypoint === undefined) return { ...options, command };
  const whole = entrypoint ? [entrypoint, ...command] : command;
  if (whole.length === 0) throw new UsageError("With an empty --entrypoint, give a command.");
  return { ...options, entrypoint: whole.slice(0, 1), command: whole.slice(1) };
}
