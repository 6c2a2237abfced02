import type { Command } from "commander";
import {
  InstanceState,
  type Member,
  MemberSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Context } from "../context.js";
import { instanceJson, jsonOf } from "../json.js";
import { findTargets, forEach, type TargetFlags, withTargets } from "../targets.js";
import { table, timeText } from "../text.js";
import { word } from "../values.js";

export function addFleetVerbs(program: Command, context: Context): void {
  withTargets(program.command("backup"))
    .description("wait until the node's bucket has an instance, after a checkpoint if it runs")
    .action(async (names: string[], flags: TargetFlags) => {
      const saved = await forEach(
        context,
        await findTargets(context, names, flags),
        ({ instance }) => instance.backUp(),
      );
      if (saved.length > 0) context.print(saved.map(instanceJson), "");
    });

  withTargets(program.command("recover"))
    .description(
      "bring a held instance back from its last upload, once you know that it runs nowhere",
    )
    .action(async (names: string[], flags: TargetFlags) => {
      const found = await forEach(
        context,
        await findTargets(context, names, flags),
        ({ instance }) => instance.recover(),
      );
      for (const { spec, policy, state, backup } of found) {
        const when = state === InstanceState.RUNNING ? "" : timeText(backup?.takenAt);
        context.note(
          `${policy?.name || spec?.instanceId} is ${InstanceState[state]}${when ? `, as it was at ${when}` : ""}`,
        );
      }
      if (found.length > 0) context.print(found.map(instanceJson), "");
    });

  program
    .command("nodes")
    .description("list the nodes of the fleet")
    .action(async () => {
      const nodes = await (await context.client()).nodes();
      const head = ["ID", "HOST", "ADDRESS", "STATE", "INSTANCES", "MEMORY LEFT", "CPU CLASS"];
      context.print(nodes.map(nodeJson), table([head, ...nodes.map(nodeRow)]));
    });

  program
    .command("move")
    .description("take an instance to another node, with its memory")
    .argument("<instance>", "an id or a name", word)
    .argument("[node]", "an id, an address or a host name (default: any that has room)", word)
    .action(async (name: string, node?: string) => {
      const instance = await context.instance(name);
      await context.follow((options) => instance.move(node, options));
    });
}

function nodeJson(member: Member) {
  const { info, ...rest } = jsonOf(MemberSchema, member);
  return { ...(info as object), ...rest, address: member.info?.fleet?.advertise || null };
}

function nodeRow({ info, hostname, isLost, isDrained, instanceCount }: Member): string[] {
  const state = isLost ? "LOST" : isDrained ? "DRAINED" : "UP";
  const [count, room] = isLost
    ? ["-", "-"]
    : [String(instanceCount), `${info?.allocatableResources?.memMib} MiB`];
  return [
    info?.nodeId ?? "",
    hostname,
    info?.fleet?.advertise || "-",
    state,
    count,
    room,
    info?.cpuClass ?? "",
  ];
}
