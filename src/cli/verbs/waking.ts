import type { Command } from "commander";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";
import { instanceJson } from "../json.js";
import { port } from "../port-options.js";
import { deadline, duration } from "../times.js";
import { word } from "../values.js";

interface LeaseFlags {
  release?: boolean;
  lease?: string;
  wake?: boolean;
}

export function addWakingVerbs(program: Command, context: Context): void {
  const verb = (name: string, description: string) =>
    program.command(name).description(description).argument("<instance>", "an id or a name");

  verb("url", "print the address at which the gateway serves a published port")
    .argument("<port>", "as given to --publish", port)
    .option("--token", "print the port's access token instead")
    .action(async (idOrName: string, port: number, flags: { token?: boolean }) => {
      const { url, token } = await (await context.instance(idOrName)).endpoint(port);
      context.print({ url, token: flags.token ? token : undefined }, flags.token ? token : url);
    });

  verb("wake-at", "set the alarm that resumes or starts an instance")
    .argument("[when]", "a duration from now, such as 1h30m, or an RFC 3339 time", deadline)
    .option("--clear", "remove the alarm")
    .action(async (idOrName: string, when: Date | "none" | undefined, { clear }) => {
      if (!when === !clear) throw new UsageError("Give either a time, such as 1h30m, or --clear.");
      const time = when instanceof Date ? when : null;
      const instance = await (await context.instance(idOrName)).wakeAt(time);
      context.print([instanceJson(instance)], "");
    });

  verb("keep-awake", "take a lease that stops the TTL and the idle action from pausing an instance")
    .argument("[duration]", "from now, such as 90s or 1h30m, and at most a day", duration)
    .option("--release", "end the lease")
    .option(
      "--lease <name>",
      "the lease's name, so that each holder has its own (default: client)",
      word,
    )
    .option("--wake", "also resume the instance if it is paused")
    .action(async (idOrName: string, seconds: number | undefined, flags: LeaseFlags) => {
      const { release, lease, wake } = flags;
      if ((seconds === undefined) === !release) {
        throw new UsageError("Give either a duration, such as 30m, or --release.");
      }
      if (wake && !seconds) throw new UsageError("--wake needs a duration, such as 30m.");
      const handle = await context.instance(idOrName);
      context.print([instanceJson(await handle.keepAwakeFor(seconds ?? 0, { lease, wake }))], "");
    });
}
