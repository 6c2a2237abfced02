import { isatty } from "node:tty";
import type { Command } from "commander";
import { attach } from "../attach.js";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";
import { trailingCommand } from "../trailing-command.js";
import { trueOrFalse, variable } from "../values.js";

interface CommandFlags {
  interactive?: boolean;
  t?: boolean;
  tty?: boolean;
  env?: Record<string, string>;
  workdir?: string;
  user?: string;
}

const BEST_SHELL = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec /bin/sh"];

export function addCommandVerbs(program: Command, context: Context): void {
  const runIn = async (idOrName: string, command: string[], flags: CommandFlags) => {
    // A terminal would put carriage returns into output that goes to a file or a pipe.
    const tty = flags.tty ?? flags.t ?? (isatty(0) && isatty(1));
    const forwardInput = flags.interactive || tty || !isatty(0);
    const { env, workdir, user } = flags;
    const instance = await context.instance(idOrName);
    process.exitCode = await attach(instance, command, { env, workdir, user, tty, forwardInput });
  };

  const exec = withCommandOptions(program.command("exec"))
    .description("run a command in an instance, and exit with its code")
    .argument("<command...>")
    .passThroughOptions()
    .option("-i, --interactive", "forward the keyboard even without a terminal")
    .option("-t", "run it on a terminal (default: when stdin and stdout are terminals)")
    .option("--tty <true|false>", "whether to run it on a terminal", trueOrFalse)
    .action(async (idOrName: string, words: string[]) => {
      const command = trailingCommand(exec, words);
      if (command.length === 0) throw new UsageError("Give a command after the instance and --.");
      await runIn(idOrName, command, exec.opts());
    });

  withCommandOptions(program.command("shell"))
    .description("open bash in an instance, or sh if it has no bash")
    .action((idOrName: string, flags: CommandFlags) => runIn(idOrName, BEST_SHELL, flags));
}

function withCommandOptions(verb: Command): Command {
  return verb
    .argument("<instance>", "an id or a name")
    .option("-e, --env <key[=value]>", "a variable; KEY alone passes it on from here", variable)
    .option("-w, --workdir <dir>", "the working folder (default: the workload's)")
    .option("-u, --user <user[:group]>", "by name or number (default: the workload's)");
}
