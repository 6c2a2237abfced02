import { randomBytes } from "node:crypto";
import type { InstanceRecord } from "../journal/records.js";

/** What a node shows an instance's agent. */
export const newToken = () => randomBytes(32).toString("hex");

/** Shorter values, such as `1` or `true`, are no secrets and would be found everywhere. */
const MIN_SECRET_LENGTH = 8;

/** A guest's text with the name of each of the instance's own variables in the place of its value. */
export function withoutSecrets(text: string, { instance, bootstrap }: InstanceRecord): string {
  return Object.entries({ ...instance.spec.process?.env, TOKEN: bootstrap?.token ?? "" })
    .filter(([, value]) => value.length >= MIN_SECRET_LENGTH)
    .sort(([, a], [, b]) => b.length - a.length)
    .reduce((rest, [name, value]) => rest.replaceAll(value, () => `$${name}`), text);
}
