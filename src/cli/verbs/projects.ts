import { type Command, InvalidArgumentError } from "commander";
import { sizeText } from "../../core/texts.js";
import {
  Grant,
  type Key,
  KeySchema,
  type Project,
  ProjectSchema,
  type UsageRow,
  UsageRowSchema,
} from "../../gen/barista/node/v1alpha1/projects_pb.js";
import type { Context } from "../context.js";
import { jsonOf } from "../json.js";
import { forEach, subjectsOf } from "../targets.js";
import { table, timeText } from "../text.js";
import { day, deadline } from "../times.js";
import { each, oneOf, selector, wholeNumber, word } from "../values.js";

const GRANTS = {
  "host-paths": Grant.HOST_PATHS,
  "private-network": Grant.PRIVATE_NETWORK,
  "unwalled-runtimes": Grant.UNWALLED_RUNTIMES,
  "registry-login": Grant.REGISTRY_LOGIN,
  "registry-push": Grant.REGISTRY_PUSH,
};

/** Commander cannot store a null. */
type Limit = number | "none" | undefined;
const orNull = <T>(given: T | "none") => (given === "none" ? null : given);

export function addProjectVerbs(program: Command, context: Context): void {
  addKeyVerbs(
    program.command("key").description("make, list or revoke the projects' keys"),
    context,
  );

  program
    .command("quota")
    .description("show the project's quota and what is taken of it, or change it")
    .option("--instances <count>", "how many instances it may have, or none", limit)
    .option("--mem-mib <mib>", "the memory of its instances that run, or none", limit)
    .option("--disk-mib <mib>", "the size of its disks, snapshots and images, or none", limit)
    .action(async ({ instances, memMib, diskMib }: Record<string, Limit>) => {
      const barista = await context.client();
      const limits = {
        instances: orNull(instances),
        memMib: orNull(memMib),
        diskMib: orNull(diskMib),
      };
      const isChange = Object.values(limits).some((it) => it !== undefined);
      const project = await (isChange ? barista.setQuota(limits) : barista.project());
      context.print(jsonOf(ProjectSchema, project), quotaTable(project));
    });

  program
    .command("usage")
    .description("show CPU time, memory-hours and storage, by project and label")
    .option(
      "--since <day>",
      "a date such as 2030-01-31, or a duration such as 30d; whole days count, in UTC",
      day,
    )
    .option("--by <label>", "give a row for each value of this label", word)
    .option("-l, --label <key=value>", "count only what has this label; may be repeated", selector)
    .action(async ({ since, by, label }) => {
      const rows = await (await context.client()).usage({ since, byLabel: by, labels: label });
      context.print(
        rows.map((it) => jsonOf(UsageRowSchema, it)),
        usageTable(rows, by),
      );
    });
}

function addKeyVerbs(key: Command, context: Context): void {
  key
    .command("create")
    .description("make a key for the project of --project, and print it this once")
    .argument("<name>", "up to 63 of a-z, 0-9 and inner dashes", word)
    .option("--read-only", "it may look, and change nothing")
    .option(
      "--expires <when>",
      "a duration from now, such as 30d, or an RFC 3339 time (default: none)",
      deadline,
    )
    .option(
      "--grant <grant>",
      `${Object.keys(GRANTS).join(", ")}; may be repeated`,
      each(oneOf(GRANTS)),
    )
    .action(async (name: string, { readOnly, expires, grant: grants }) => {
      const barista = await context.client();
      const { key, token } = await barista.keys.create(name, {
        readOnly,
        grants,
        expiresAt: orNull(expires),
      });
      context.print({ ...jsonOf(KeySchema, key), token }, token);
    });

  key
    .command("ls")
    .description("list the keys")
    .action(async () => {
      const keys = await (await context.client()).keys.list();
      context.print(
        keys.map((it) => jsonOf(KeySchema, it)),
        keyTable(keys),
      );
    });

  key
    .command("rm")
    .alias("delete")
    .description("revoke keys of the project of --project")
    .argument("<names...>", "as key ls lists them", each(word))
    .action(async (names: string[]) => {
      const barista = await context.client();
      await forEach(context, subjectsOf(names), ({ given }) => barista.keys.remove(given));
    });
}

function limit(text: string): Limit {
  if (text.trim().toLowerCase() === "none") return "none";
  try {
    return wholeNumber(0)(text);
  } catch {
    throw new InvalidArgumentError("Give a whole number without a unit, or none.");
  }
}

function keyTable(keys: Key[]): string {
  const rows = keys.map(({ name, project, readOnly, grants, expiresAt }) => [
    name,
    project,
    readOnly ? "read-only" : "full",
    Object.entries(GRANTS)
      .flatMap(([word, grant]) => (grants.includes(grant) ? word : []))
      .join(", ") || "-",
    timeText(expiresAt) ?? "never",
  ]);
  return table([["NAME", "PROJECT", "ACCESS", "GRANTS", "EXPIRES"], ...rows]);
}

function quotaTable({ name, quota, taken }: Project): string {
  const labels = { instances: "instances", memMib: "memory, MiB", diskMib: "disk, MiB" };
  const rows = (["instances", "memMib", "diskMib"] as const).map((it) => [
    name,
    labels[it],
    String(taken?.[it] ?? 0),
    String(quota?.[it] ?? "none"),
  ]);
  return table([["PROJECT", "RESOURCE", "TAKEN", "QUOTA"], ...rows]);
}

function usageTable(all: UsageRow[], label: string | undefined): string {
  const rows = all.map((row) => [
    row.project,
    ...(label ? [row.labelValue || "-"] : []),
    `${row.cpuSeconds.toFixed(1)} s`,
    `${(row.memoryMibHours / 1024).toFixed(2)} GiB-h`,
    ...[row.diskBytes, row.snapshotBytes, row.imageBytes].map((bytes) => sizeText(bytes)),
  ]);
  return table([
    ["PROJECT", ...(label ? [label] : []), "CPU", "MEMORY", "DISKS", "SNAPSHOTS", "IMAGES"],
    ...rows,
  ]);
}
