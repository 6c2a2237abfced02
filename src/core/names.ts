import { invalid } from "./errors.js";
import { isUlid } from "./ids.js";

const NAME = /^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$/;

/** A name has to fit in a host name, and must not be mistaken for an id. */
export function checkName(name: string, what: string, { mayBeId = false } = {}): void {
  if (NAME.test(name) && (mayBeId || !isUlid(name))) return;
  throw invalid(
    `"${name}" cannot name ${what}. Use up to 63 of a-z, 0-9 and inner dashes${mayBeId ? "" : ", and not an id"}.`,
  );
}

/** The name as it is stored. */
export function storedName(typed: string, what: string): string {
  const name = typed.trim().toLowerCase();
  checkName(name, what);
  return name;
}
