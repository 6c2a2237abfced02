import { monotonicFactory } from "ulid";

/** A new ULID. Those of one process sort in the order in which they were made. */
export const newId = monotonicFactory();

export function isUlid(text: string): boolean {
  return /^[0-7][0-9A-HJKMNP-TV-Z]{25}$/i.test(text);
}
