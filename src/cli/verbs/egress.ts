import { setTimeout } from "node:timers/promises";
import type { Command } from "commander";
import { exitCodeFor } from "../../core/exit-code.js";
import {
  type Destination,
  DestinationSchema,
  Outcome,
  SecretSchema,
} from "../../gen/barista/node/v1alpha1/network_pb.js";
import type { InstanceHandle } from "../../sdk/index.js";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";
import { readHidden } from "../hidden-input.js";
import { jsonOf } from "../json.js";
import { forEach, subjectsOf } from "../targets.js";
import { table, timeText } from "../text.js";
import { each, word } from "../values.js";

const FOLLOW_GAP_MS = 500;

export function addEgressVerbs(program: Command, context: Context): void {
  program
    .command("connections")
    .description("show what an instance has reached, and what was refused")
    .argument("<instance>", "an id or a name", word)
    .option("-f, --follow", "go on printing them as they happen")
    .action(async (idOrName: string, { follow }) => {
      const instance = await context.instance(idOrName);
      if (follow) return followConnections(context, instance);
      const all = await instance.connections();
      const head = ["LAST", "OUTCOME", "PROTOCOL", "DESTINATION", "COUNT", "REASON"];
      context.print(
        all.map((it) => jsonOf(DestinationSchema, it)),
        table([head, ...all.map(cellsOf)]),
      );
    });

  const secret = program
    .command("secret")
    .description("store, list or remove values that instances use without seeing them");

  secret
    .command("set")
    .description("read a value from stdin, and store it or replace the one that has this name")
    .argument("<name>", "letters, digits and underscores, such as API_KEY", word)
    .option(
      "--domain <names...>",
      "the hosts that may be sent it, each a name or *.name (default: as before)",
    )
    .allowExcessArguments()
    .action(async (name: string, { domain: domains }, { args }: Command) => {
      if (args.length > 1)
        throw new UsageError("Give the value on stdin, where other users cannot see it.");
      const barista = await context.client();
      const stored = await barista.secrets.set(name, await readHidden("Value: "), { domains });
      context.print(jsonOf(SecretSchema, stored), "");
    });

  secret
    .command("ls")
    .description("list the secrets, without their values")
    .action(async () => {
      const all = await (await context.client()).secrets.list();
      const rows = all.map((it) => [
        it.name,
        it.project,
        it.domains.join(", "),
        timeText(it.updatedAt) ?? "",
      ]);
      context.print(
        all.map((it) => jsonOf(SecretSchema, it)),
        table([["NAME", "PROJECT", "DOMAINS", "UPDATED"], ...rows]),
      );
    });

  secret
    .command("rm")
    .alias("delete")
    .description("remove secrets; their placeholders stop working at once")
    .argument("<names...>", "as secret ls lists them", each(word))
    .action(async (names: string[]) => {
      const barista = await context.client();
      await forEach(context, subjectsOf(names), ({ given }) => barista.secrets.remove(given));
    });
}

/** A destination is printed again whenever it has been tried again. */
async function followConnections(context: Context, instance: InstanceHandle): Promise<void> {
  process.stdout.once("error", () => process.exit(exitCodeFor("SIGPIPE")));
  for (let printed = new Set<string>(); ; await setTimeout(FOLLOW_GAP_MS)) {
    const lines = new Map((await instance.connections()).map((it) => [table([cellsOf(it)]), it]));
    for (const [line, it] of lines)
      if (!printed.has(line)) context.print(jsonOf(DestinationSchema, it), line);
    printed = new Set(lines.keys());
  }
}

function cellsOf({
  lastAt,
  outcome,
  protocol,
  name,
  address,
  port,
  count,
  reason,
}: Destination): string[] {
  const where = `${name || address}${port ? `:${port}` : ""}`;
  return [
    timeText(lastAt) ?? "",
    Outcome[outcome].toLowerCase(),
    protocol,
    where,
    String(count),
    reason,
  ];
}
