// How a verb finds the instances to act on: one by its id or name, or many by their labels.
import type { Command } from "commander";
import pLimit from "p-limit";
import { displayName } from "../core/states.js";
import type { Instance, InstanceHandle, InstanceState, OperationOptions } from "../sdk/index.js";
import type { Context } from "./context.js";
import { reportFailure, UsageError } from "./failure.js";
import { selector, word } from "./values.js";

const MAX_AT_ONCE = 8;

export interface TargetFlags {
  label?: Record<string, string>;
}

export interface Mutation {
  /** Gives the text to print. */
  act(instance: InstanceHandle, options: OperationOptions): Promise<string>;
  /** Among many, an instance that is in this state is left alone. */
  wanted?: InstanceState;
}

export function withSelector(verb: Command): Command {
  const description = "the instances with this label; if repeated, with them all";
  return verb.option("-l, --label <key=value>", description, selector);
}

export function withTargets(verb: Command): Command {
  return withSelector(verb.argument("[instance]", "an id or a name", word));
}

export function refuseBoth(idOrName: string | undefined, { label }: TargetFlags): void {
  if (idOrName !== undefined && label)
    throw new UsageError("Give an instance or --label, not both.");
}

export async function actOnTargets(
  context: Context,
  idOrName: string | undefined,
  flags: TargetFlags,
  mutation: Mutation,
): Promise<void> {
  refuseBoth(idOrName, flags);
  if (flags.label) return actOnMany(context, flags.label, mutation);
  if (idOrName === undefined) throw new UsageError("Name an instance, or give --label KEY=VALUE.");
  const instance = await context.instance(idOrName);
  await context.follow((options) => mutation.act(instance, options));
}

/** One failure does not hold up the others. The exit code is theirs if they agree, and else 1. */
async function actOnMany(context: Context, labels: Record<string, string>, mutation: Mutation) {
  const barista = await context.client();
  const instances = await barista.list({ labels });
  if (instances.length === 0) context.note(`No instance has the labels ${JSON.stringify(labels)}.`);

  const exitCodes = new Set<number>();
  const actOn = async (listed: Instance) => {
    const subject = { id: listed.spec?.instanceId ?? "", name: displayName(listed) };
    try {
      const instance = await barista.connect(subject.id);
      // Its state may have changed while it waited for its turn.
      if ((await instance.get()).state === mutation.wanted) {
        return context.note(`${subject.name}: nothing to do`);
      }
      await context.follow((options) => mutation.act(instance, options), subject.name);
    } catch (caught) {
      exitCodes.add(reportFailure(caught, context.json, subject));
    }
  };
  const limit = pLimit(MAX_AT_ONCE);
  await Promise.all(instances.map((instance) => limit(actOn, instance)));
  if (exitCodes.size > 0) process.exitCode = exitCodes.size === 1 ? [...exitCodes][0] : 1;
}
