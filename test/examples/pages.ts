import { readFileSync } from "node:fs";
import { join } from "node:path";
import { CHECKOUT } from "./user.js";

export const read = (page: string) => readFileSync(join(CHECKOUT, page), "utf8");

export const snippetsOf = (page: string) =>
  [...read(page).matchAll(/^ *```.*\n([\s\S]*?)^ *```$/gm)].map(([, code]) => code);

/** Each snippet for a shell, with the output that the page shows after it. */
export function stepsOf(page: string) {
  const step = /^```sh\n([\s\S]*?)^```\n(?:\n```text\n([\s\S]*?)^```$)?/gm;
  return [...read(page).matchAll(step)].map(([, code, shown = ""]) => ({ code, shown }));
}
