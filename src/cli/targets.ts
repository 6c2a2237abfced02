// How a verb finds the instances to act on, by id, name or label, and acts on several at once.
import type { Command } from "commander";
import pLimit from "p-limit";
import { displayName } from "../core/states.js";
import type { InstanceHandle } from "../sdk/index.js";
import type { Context } from "./context.js";
import { reportFailure, type Subject, UsageError } from "./failure.js";
import { each, selector, word } from "./values.js";

const MAX_AT_ONCE = 8;

export interface TargetFlags {
  label?: Record<string, string>;
}

export interface Target extends Subject {
  instance: InstanceHandle;
}

export function withSelector(verb: Command): Command {
  return verb.option(
    "-l, --label <key=value>",
    "select instances by label; if repeated, all must match",
    selector,
  );
}

export function withTargets(verb: Command): Command {
  return withSelector(verb.argument("[instances...]", "ids or names", each(word)));
}

/** The instances that the command line names or selects. An unknown one is reported and left out. */
export async function findTargets(
  context: Context,
  names: string[],
  { label }: TargetFlags,
): Promise<Target[]> {
  if (names.length > 0 && label) throw new UsageError("Give instances or --label, not both.");
  if (names.length === 0 && !label)
    throw new UsageError("Name an instance, or give --label KEY=VALUE.");
  const barista = await context.client();
  const subjects = label
    ? (await barista.list({ labels: label })).map((it) => ({
        given: it.spec?.instanceId ?? "",
        name: displayName(it),
      }))
    : subjectsOf(names);
  if (subjects.length === 0) context.note(`No instance has the labels ${JSON.stringify(label)}.`);
  const targets = await forEach(context, subjects, async ({ given, name }) => {
    const instance = await barista.connect(given);
    return { instance, name, instanceId: name && instance.id };
  });
  // An instance may have been given by both its name and its id.
  const ids = new Set<string>();
  return targets.filter(({ instance: { id } }) => !ids.has(id) && ids.add(id));
}

/** Messages name their subject only if there are several. */
export function subjectsOf(words: string[]): { given: string; name?: string }[] {
  return [...new Set(words)].map((given) => ({
    given,
    name: words.length > 1 ? given : undefined,
  }));
}

/**
 * Works on several subjects at once, and returns the results of those that succeed. Each failure is
 * reported. The exit code is that of the failures, or 1 if theirs differ.
 */
export async function forEach<S extends Subject, Result>(
  context: Context,
  subjects: S[],
  work: (subject: S) => Promise<Result>,
): Promise<Result[]> {
  const limit = pLimit(MAX_AT_ONCE);
  async function attempt(subject: S): Promise<Result[]> {
    try {
      return [await work(subject)];
    } catch (caught) {
      const code = reportFailure(caught, context.json, subject);
      process.exitCode = (process.exitCode ?? code) === code ? code : 1;
      return [];
    }
  }
  return (await Promise.all(subjects.map((subject) => limit(attempt, subject)))).flat();
}
