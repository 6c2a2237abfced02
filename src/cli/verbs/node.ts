import type { Command } from "commander";
import { BaristaError } from "../../core/errors.js";
import { displayName } from "../../core/states.js";
import { DiskUsageSchema, NodeInfoSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Context } from "../context.js";
import { reportFailure } from "../failure.js";
import { jsonOf, operationJson, statsJson } from "../json.js";
import { Progress } from "../progress.js";
import type { Target } from "../targets.js";
import { findTargets, forEach, type TargetFlags, withTargets } from "../targets.js";
import { diskUsageText, nodeText, statsTable } from "../text.js";

export function addNodeVerbs(program: Command, context: Context): void {
  program
    .command("node")
    .description("show information about the node")
    .command("info")
    .description("show the node's identity, resources and runtimes")
    .action(async () => {
      const node = await (await context.client()).info();
      context.print(jsonOf(NodeInfoSchema, node), nodeText(node));
    });

  withTargets(program.command("stats"))
    .description("show the memory, CPU time and disk that instances use")
    .action(async (names: string[], flags: TargetFlags) => {
      const barista = await context.client();
      const statsOf = ({ instance }: Target) => barista.stats({ instance: instance.id });
      const stats =
        names.length > 0
          ? (await forEach(context, await findTargets(context, names, flags), statsOf)).flat()
          : await barista.stats({ labels: flags.label });
      if (names.length > 0 && stats.length === 0) return;
      context.print(stats.map(statsJson), statsTable(stats));
    });

  program
    .command("df")
    .description("show the disk space that the node uses")
    .action(async () => {
      const usage = await (await context.client()).diskUsage();
      context.print(jsonOf(DiskUsageSchema, usage), diskUsageText(usage));
    });

  program
    .command("drain")
    .description("pause every running instance; the node resumes them at its next start")
    .option("--evacuate", "first move every instance that can go to the fleet's other nodes")
    .action(({ evacuate }) => drain(context, evacuate));
}

async function drain(context: Context, evacuate?: boolean): Promise<void> {
  const barista = await context.client();
  const pauses = await barista.drain({ evacuate });
  context.print(pauses.map(operationJson), "");

  // The node may be stopped as soon as it has drained, and the report must not depend on it.
  const instances = await barista.list().catch(() => []);
  const names = new Map(instances.map((it) => [it.spec?.instanceId, displayName(it)]));
  for (const pause of pauses) {
    const { instanceId, error } = pause;
    const name = names.get(instanceId) ?? `instance ${instanceId}`;
    new Progress(process.stderr, context.json, name).show(pause);
    if (!error) continue;
    reportFailure(BaristaError.of(error), context.json, { instanceId, name });
    process.exitCode = 1;
  }
  for (const [kind, done] of [
    ["move", "moved"],
    ["pause", "paused"],
  ].slice(evacuate ? 0 : 1)) {
    const all = pauses.filter((it) => it.kind === kind);
    context.note(`drain: ${done} ${all.filter(({ error }) => !error).length} of ${all.length}`);
  }
}
