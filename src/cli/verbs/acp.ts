import type { Command } from "commander";
import type { Context } from "../context.js";
import { type EnvFlags, environmentOf } from "../env-file.js";
import { reportFailure, UsageError } from "../failure.js";
import { duration } from "../times.js";
import { trailingCommand } from "../trailing-command.js";
import { withCommandOptions } from "./commands.js";

const DEFAULT_AWAIT_ANSWER_SECONDS = 600;

interface AcpFlags extends EnvFlags {
  workdir?: string;
  user?: string;
  awaitAnswer?: number;
  verbatim?: boolean;
}

export function addAcpVerb(program: Command, context: Context): void {
  const acp = withCommandOptions(program.command("acp"))
    .description("run an ACP agent in an instance for an editor, and let it sleep between turns")
    .argument("<command...>", "the agent, which speaks ACP on its stdin and stdout")
    .passThroughOptions()
    .option(
      "--await-answer <duration>",
      "how long the instance stays awake while the agent waits for the user, or none for no limit (default: 10m)",
      duration,
    )
    .option(
      "--verbatim",
      "do not translate paths, and let the agent use the editor's files and terminals",
    )
    .action(async (idOrName: string, words: string[]) => {
      const command = trailingCommand(acp, words);
      if (command.length === 0) throw new UsageError("Give the agent after the instance and --.");
      const flags = acp.opts<AcpFlags>();
      const { awaitAnswer = DEFAULT_AWAIT_ANSWER_SECONDS } = flags;
      const answerTimeoutMs = awaitAnswer * 1000 || Infinity;
      const options = { ...flags, env: await environmentOf(flags), answerTimeoutMs };
      const { bridge } = await import("../../acp/bridge.js");
      const ending = bridge(await context.instance(idOrName), command, options);
      // An agent that is left asleep would keep this process waiting for its resume.
      process.exit(await ending.catch((error) => reportFailure(error, context.json)));
    });
}
