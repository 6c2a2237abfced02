import type { Command } from "commander";
import { SnapshotSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Context } from "../context.js";
import { jsonOf } from "../json.js";
import type { TargetFlags } from "../targets.js";
import { findTargets, forEach, subjectsOf, withTargets } from "../targets.js";
import { snapshotTable } from "../text.js";
import { each, word } from "../values.js";

const NAME = "a name that is unique among the instance's snapshots";

export function addSnapshotVerbs(program: Command, context: Context): void {
  const capture =
    (method: "checkpoint" | "createSnapshot") =>
    async (names: string[], flags: TargetFlags & { name?: string }) => {
      await forEach(context, await findTargets(context, names, flags), ({ instance, name }) =>
        context.follow(
          async (options) => (await instance[method]({ ...options, name: flags.name })).snapshotId,
          name,
        ),
      );
    };

  withTargets(program.command("checkpoint"))
    .description("take a snapshot while an instance keeps running, and print its id")
    .option("--name <name>", NAME, word)
    .action(capture("checkpoint"));

  program
    .command("rollback")
    .description(
      "restore an instance's memory and disk from a snapshot, and keep the state that this replaces",
    )
    .argument("<instance>", "an id or a name", word)
    .argument("<snapshot>", "the id or the name of one of its snapshots", word)
    .option("--require-memory", "fail if the memory cannot be restored, instead of cold booting")
    .action(async (idOrName: string, snapshot: string, flags: { requireMemory?: boolean }) => {
      const instance = await context.instance(idOrName);
      await context.follow((options) => instance.rollback(snapshot, { ...flags, ...options }));
    });

  program
    .command("snapshots")
    .description("list the snapshots, the oldest first")
    .option("--instance <instance>", "only those of this instance", word)
    .action(async ({ instance }: { instance?: string }) => {
      const snapshots = await (await context.client()).snapshots({ instance });
      context.print(
        snapshots.map((it) => jsonOf(SnapshotSchema, it)),
        snapshotTable(snapshots),
      );
    });

  const snapshot = program.command("snapshot").description("create or delete a snapshot");
  withTargets(snapshot.command("create"))
    .description("take a snapshot of a running, paused or stopped instance, and print its id")
    .option("--name <name>", NAME, word)
    .action(capture("createSnapshot"));
  snapshot
    .command("delete")
    .alias("rm")
    .description("remove snapshots")
    .argument("<snapshots...>", "ids, names, or INSTANCE/NAME", each(word))
    .action(async (words: string[]) => {
      const barista = await context.client();
      await forEach(context, subjectsOf(words), ({ given, name }) =>
        context.follow((options) => barista.deleteSnapshot(given, options), name),
      );
    });
}
