import type { Command } from "commander";
import type { Context } from "../context.js";
import { snapshotJson } from "../json.js";
import { actOnTargets, type TargetFlags, withTargets } from "../targets.js";
import { snapshotTable } from "../text.js";
import { word } from "../values.js";

const NAME = "a name that is unique among the instance's snapshots";

export function addSnapshotVerbs(program: Command, context: Context): void {
  const capture =
    (method: "checkpoint" | "createSnapshot") =>
    (idOrName: string | undefined, flags: TargetFlags & { name?: string }) =>
      actOnTargets(context, idOrName, flags, {
        act: async (instance, options) =>
          (await instance[method]({ ...options, name: flags.name })).snapshotId,
      });

  withTargets(program.command("checkpoint"))
    .description("take a snapshot while an instance runs on, and print its id")
    .option("--name <name>", NAME, word)
    .action(capture("checkpoint"));

  program
    .command("snapshots")
    .description("list the snapshots, the oldest first")
    .option("--instance <instance>", "only those of this instance", word)
    .action(async ({ instance }: { instance?: string }) => {
      const snapshots = await (await context.client()).snapshots({ instance });
      context.print(snapshots.map(snapshotJson), snapshotTable(snapshots));
    });

  const snapshot = program.command("snapshot").description("create or delete a snapshot");
  withTargets(snapshot.command("create"))
    .description("take a snapshot of a running or a paused instance, and print its id")
    .option("--name <name>", NAME, word)
    .action(capture("createSnapshot"));
  snapshot
    .command("delete")
    .description("remove a snapshot")
    .argument("<snapshot-id>", "as the snapshots verb lists it", word)
    .action(async (snapshotId: string) => {
      const barista = await context.client();
      await context.follow((options) => barista.deleteSnapshot(snapshotId, options).then(() => ""));
    });
}
