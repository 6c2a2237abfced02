import { createInterface } from "node:readline/promises";
import { isatty } from "node:tty";
import { type Command, Option } from "commander";
import { BaristaError } from "../../core/errors.js";
import { InstanceState } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Operation } from "../../sdk/index.js";
import type { Context } from "../context.js";
import { UsageError } from "../failure.js";
import {
  type ForkFlags,
  forkOptions,
  withDropOptions,
  withSettingOptions,
} from "../fork-options.js";
import { instanceJson } from "../json.js";
import { Progress } from "../progress.js";
import type { Target, TargetFlags } from "../targets.js";
import { findTargets, forEach, withTargets } from "../targets.js";
import { duration } from "../times.js";
import { each, wholeNumber, word } from "../values.js";

/** The state that each verb leads to. */
const GOALS = {
  start: InstanceState.RUNNING,
  stop: InstanceState.STOPPED,
  pause: InstanceState.PAUSED,
  resume: InstanceState.RUNNING,
  destroy: InstanceState.DESTROYED,
};

interface Flags extends TargetFlags {
  snapshot?: string;
  standby?: number;
  keepSnapshots?: boolean;
  yes?: boolean;
  force?: boolean;
}

export function addLifecycleVerbs(program: Command, context: Context): void {
  /** A verb that calls the SDK's method of the same name, with its flags as the options. */
  const verb = (method: keyof typeof GOALS, description: string) =>
    withTargets(program.command(method))
      .description(description)
      .action(async (names: string[], flags: Flags) => {
        const targets = await findTargets(context, names, flags);
        if (method === "destroy") await confirmDestroy(targets, flags);
        const asked = { ...flags, standbySeconds: flags.standby };
        await forEach(context, targets, async ({ instance, name }) => {
          try {
            await context.follow((options) => instance[method]({ ...asked, ...options }), name);
          } catch (caught) {
            // Even with --strict, a selector skips the instances that are there already.
            const isThere = !flags.snapshot && BaristaError.from(caught).state === GOALS[method];
            if (!flags.label || !isThere) throw caught;
            context.note(`${name}: nothing to do`);
          }
        });
      });

  verb("start", "cold boot an instance, on its disk as it was left");
  verb("stop", "end an instance's workload, keeping its disk but not its memory").option(
    "--grace-seconds <seconds>",
    "how long to wait after the stop signal before killing it (default: 10)",
    wholeNumber(0),
  );
  verb("pause", "save an instance's memory to disk and release its sandbox")
    .option(
      "--require-memory",
      "fail if the memory cannot be saved, instead of keeping only the disk",
    )
    .option(
      "--standby <duration>",
      "keep its frozen sandbox that long, for a faster wake, or none (default: its own setting)",
      duration,
    )
    .addOption(new Option("--disk-only", "discard its memory").conflicts("requireMemory"));
  verb("resume", "continue from where an instance was paused")
    .option(
      "--snapshot <id|name>",
      "roll a paused or stopped instance back instead; see rollback",
      word,
    )
    .option("--require-memory", "fail if the memory cannot be restored, instead of cold booting");
  verb("destroy", "remove an instance with its memory, its disk and its snapshots")
    .option("--keep-snapshots", "leave its snapshots on the node")
    .option("-y, --yes", "do not ask before removing named snapshots")
    .option("-f, --force", "the same as --yes");

  withDropOptions(withSettingOptions(program.command("update")))
    .argument("<instances...>", "ids or names", each(word))
    .option("--remove-label <key>", "take a label away; may be repeated", each(word))
    .description(
      "change an instance's settings, labels or variables, or give it more memory, CPUs or disk",
    )
    .action(async (names: string[], flags: ForkFlags & { removeLabel?: string[] }) => {
      const { env, ...rest } = await forkOptions(flags);
      const hasEnv = Object.keys(env ?? {}).length > 0;
      const changes = { ...rest, env: hasEnv ? env : undefined, removeLabels: flags.removeLabel };
      if (Object.values(changes).every((value) => value === undefined)) {
        throw new UsageError("Give something to change, such as --ttl 10m.");
      }
      const targets = await findTargets(context, names, {});
      const updated = await forEach(context, targets, ({ instance, name }) => {
        const progress = new Progress(process.stderr, context.json, name);
        const onProgress = (operation: Operation) => progress.show(operation);
        return instance.update({ ...changes, onProgress }).finally(() => progress.clear());
      });
      if (updated.length > 0) context.print(updated.map(instanceJson), "");
    });
}

/** Asks a user at a terminal before named snapshots are lost, and throws unless they agree. */
async function confirmDestroy(
  targets: Target[],
  { keepSnapshots, yes, force }: Flags,
): Promise<void> {
  if (keepSnapshots || yes || force || !isatty(0)) return;
  const named: string[] = [];
  for (const target of targets) {
    const snapshots = (await target.instance.snapshots()).filter(({ name }) => name);
    named.push(...snapshots.map(({ name }) => (target.name ? `${name} of ${target.name}` : name)));
  }
  if (named.length === 0) return;
  process.stderr.write(
    `This also removes the named snapshots: ${named.join(", ")}. Destroy? [y/N] `,
  );
  let answer = "";
  const lines = createInterface({ input: process.stdin });
  for await (answer of lines) break;
  lines.close();
  if (/^y(es)?$/i.test(answer.trim())) return;
  throw new Error("Nothing was destroyed. To keep the snapshots, add --keep-snapshots.");
}
