import type { Command } from "commander";
import { BaristaError } from "../../core/errors.js";
import { displayName } from "../../core/states.js";
import type { Context } from "../context.js";
import { reportFailure } from "../failure.js";
import { nodeJson, operationJson } from "../json.js";
import { Progress } from "../progress.js";
import { refuseBoth, type TargetFlags, withTargets } from "../targets.js";
import { nodeText } from "../text.js";
import { diskUsageJson, diskUsageText, statsJson, statsTable } from "../usage.js";

export function addNodeVerbs(program: Command, context: Context): void {
  program
    .command("node")
    .description("ask about the node itself")
    .command("info")
    .description("show the node's identity, resources and runtimes")
    .action(async () => {
      const node = await (await context.client()).info();
      context.print(nodeJson(node), nodeText(node));
    });

  withTargets(program.command("stats"))
    .description("show the memory, processor time and disk that instances take")
    .action(async (instance: string | undefined, flags: TargetFlags) => {
      refuseBoth(instance, flags);
      const stats = await (await context.client()).stats({ instance, labels: flags.label });
      context.print(stats.map(statsJson), statsTable(stats));
    });

  program
    .command("df")
    .description("show what the node's data directory holds")
    .action(async () => {
      const usage = await (await context.client()).diskUsage();
      context.print(diskUsageJson(usage), diskUsageText(usage));
    });

  program
    .command("drain")
    .description("pause every running instance; the node resumes them at its next start")
    .action(() => drain(context));
}

async function drain(context: Context): Promise<void> {
  const barista = await context.client();
  const pauses = await barista.drain();
  context.print(pauses.map(operationJson), "");

  // The node may be stopped as soon as it has drained, and the report must not depend on it.
  const instances = await barista.list().catch(() => []);
  const names = new Map(instances.map((it) => [it.spec?.instanceId, displayName(it)]));
  for (const pause of pauses) {
    const { instanceId: id, error } = pause;
    const name = names.get(id) ?? `instance ${id}`;
    new Progress(process.stderr, context.json, name).show(pause);
    if (!error) continue;
    reportFailure(new BaristaError(error.reason, error.message), context.json, { id, name });
    process.exitCode = 1;
  }
  const paused = pauses.filter(({ error }) => !error).length;
  context.note(`drain: paused ${paused} of ${pauses.length}`);
}
