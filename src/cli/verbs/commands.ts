import { isatty } from "node:tty";
import type { Command } from "commander";
import { InstanceState } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { CommandHandle, InstanceHandle } from "../../sdk/index.js";
import { join, terminalSize } from "../attach.js";
import type { Context } from "../context.js";
import { type EnvFlags, environmentOf, withEnvOptions } from "../env-file.js";
import { UsageError } from "../failure.js";
import { trailingCommand } from "../trailing-command.js";
import { trueOrFalse, wholeNumber, word } from "../values.js";

interface CommandFlags extends EnvFlags {
  interactive?: boolean;
  t?: boolean;
  tty?: boolean;
  detach?: boolean;
  keepAllOutput?: boolean;
  workdir?: string;
  user?: string;
}

const BEST_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec /bin/sh"];

export function addCommandVerbs(program: Command, context: Context): void {
  const exec = withCommandOptions(program.command("exec"))
    .description("run a command in an instance, and exit with its code")
    .argument("<command...>")
    .passThroughOptions()
    .option(
      "-i, --interactive",
      "forward keyboard input to a command that has no terminal; with -d, keep stdin open",
    )
    .option("-t", "run it on a terminal (default: when stdin and stdout are terminals)")
    .option("--tty <true|false>", "whether to run it on a terminal", trueOrFalse)
    .option("-d, --detach", "leave it running, and print its id")
    .option(
      "--keep-all-output",
      "while detached, block it when its output buffer is full, instead of dropping the oldest",
    )
    .action(async (idOrName: string, words: string[]) => {
      const command = trailingCommand(exec, words);
      if (command.length === 0) throw new UsageError("Give a command after the instance and --.");
      await runIn(context, idOrName, command, exec.opts());
    });

  withCommandOptions(program.command("shell"))
    .description("open bash in an instance, or sh if it has no bash")
    .action((idOrName: string, flags: CommandFlags) => runIn(context, idOrName, BEST_SHELL, flags));

  program
    .command("attach")
    .description("join a command that is running or has ended, and exit with its code")
    .argument("<instance>", "an id or a name")
    .argument("<command-id>", "as exec -d or ps prints it", word)
    .option(
      "-i, --interactive",
      "forward stdin, including its end, to a command that has no terminal",
    )
    .option(
      "--offset <bytes>",
      "where in its output to begin (default: where the last client left off)",
      wholeNumber(0, Number.MAX_SAFE_INTEGER),
    )
    .action(async (idOrName: string, id: string, flags: CommandFlags & { offset?: number }) => {
      const instance = await context.instance(idOrName);
      const { state, policy } = await instance.get();
      if (state === InstanceState.PAUSED && !policy?.wakeOnUse) {
        context.note("The instance is paused. Waiting until it is resumed.");
      }
      const command = await instance.attach(id, { offset: flags.offset });
      const endInput = !!flags.interactive;
      const forwardInput = endInput || command.pty || !isatty(0);
      const hint = hintFor(instance, command);
      process.exitCode = await join(command, { hint, forwardInput, endInput, isOwn: false });
    });
}

async function runIn(context: Context, idOrName: string, argv: string[], flags: CommandFlags) {
  const { interactive, detach, keepAllOutput, workdir, user } = flags;
  // A terminal would put carriage returns into output that goes to a file or a pipe.
  const tty = flags.tty ?? flags.t ?? (!detach && isatty(0) && isatty(1));
  const { TERM } = process.env;
  const env = { ...(tty && TERM && { TERM }), ...(await environmentOf(flags)) };
  const terminal = tty ? terminalSize() : undefined;
  const instance = await context.instance(idOrName);
  const options = { env, workdir, user, terminal, keepAllOutput };
  if (detach) {
    const id = await instance.spawnDetached(argv, {
      ...options,
      keepStdinOpen: interactive || tty,
    });
    return context.print({ instance_id: instance.id, process_id: id }, id);
  }
  const command = await instance.spawn(argv, options);
  const forwardInput = interactive || tty || !isatty(0);
  const hint = hintFor(instance, command);
  process.exitCode = await join(command, { hint, forwardInput, endInput: true, isOwn: true });
}

function hintFor(instance: InstanceHandle, command: CommandHandle): string {
  return `barista attach ${instance.id} ${command.id}`;
}

export function withCommandOptions(verb: Command): Command {
  return withEnvOptions(verb)
    .argument("<instance>", "an id or a name")
    .option("-w, --workdir <dir>", "the working folder (default: the workload's)")
    .option(
      "-u, --user <user[:group]>",
      "the user to run as, by name or number (default: the workload's)",
    );
}
