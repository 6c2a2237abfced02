// Readers for the values of options. The parser puts the option's name before their messages.
import { InvalidArgumentError } from "commander";
import type { MountOptions } from "../sdk/index.js";

const MAX_UINT32 = 2 ** 32 - 1;

export function wholeNumber(min: number, max = MAX_UINT32): (text: string) => number {
  return (text) => {
    const value = /^\s*\d+\s*$/.test(text) ? Number(text) : Number.NaN;
    if (value >= min && value <= max) return value;
    const range = max === MAX_UINT32 ? `from ${min} up` : `from ${min} to ${max}`;
    throw new InvalidArgumentError(`Give a whole number ${range}, without a unit.`);
  };
}

export function ratio(text: string): number {
  const value = Number(/^\s*(\d*\.?\d+)x?\s*$/i.exec(text)?.[1]);
  if (value > 0) return value;
  throw new InvalidArgumentError("Give a number above 0, such as 1 or 1.5.");
}

export function trueOrFalse(text: string): boolean {
  const word = text.trim().toLowerCase();
  if (word === "true" || word === "false") return word === "true";
  throw new InvalidArgumentError("Give true or false.");
}

/** One of a few words, in any letter case. */
export function oneOf<T>(choices: Record<string, T>): (text: string) => T {
  return (text) => {
    const choice = new Map(Object.entries(choices)).get(text.trim().toLowerCase());
    if (choice !== undefined) return choice;
    throw new InvalidArgumentError(`Give one of ${Object.keys(choices).join(", ")}.`);
  };
}

/** An id or a name. An empty one, as from a variable that is not set, must not mean "any". */
export function word(text: string): string {
  if (text.trim()) return text.trim();
  throw new InvalidArgumentError("It is empty. Give an id or a name.");
}

/** Makes an option one that may be repeated. */
export function each<T>(read: (text: string) => T): (text: string, earlier?: T[]) => T[] {
  return (text, earlier = []) => [...earlier, read(text)];
}

/** `VOLUME:/path` or `/host/folder:/path`, with `:ro` or `:rw` after it. A folder may also begin with a dot. */
export function mount(text: string): MountOptions {
  const [, source = "", path, mode] = /^(.+?):(\/.*?)(?::(ro|rw))?$/is.exec(text.trim()) ?? [];
  if (!path || /:[\w,]*$/.test(path))
    throw new InvalidArgumentError(
      "Give VOLUME:/path or /host/folder:/path, and :ro after it for read-only.",
    );
  const readOnly = mode?.toLowerCase() === "ro";
  return /^[./]/.test(source)
    ? { hostPath: source, path, readOnly }
    : { volume: source, path, readOnly };
}

type Pairs = Record<string, string>;

/** `KEY=VALUE`, or `KEY` alone for the value that it has in this process's environment. */
export function variable(text: string, earlier: Pairs = {}): Pairs {
  if (text.includes("=") || !text) return pair(text, earlier);
  const value = process.env[text];
  if (typeof value === "string") return { ...earlier, [text]: value };
  throw new InvalidArgumentError(
    `${text} is not set here, and sudo drops most variables. Export it, or give ${text}=VALUE.`,
  );
}

/** `KEY=VALUE`, where the value may be empty and may hold further equals signs. */
export function pair(text: string, earlier: Pairs = {}): Pairs {
  const [, key, value = ""] = /^([^=]+)=(.*)$/s.exec(text) ?? [];
  if (key) return { ...earlier, [key]: value };
  throw new InvalidArgumentError("Give KEY=VALUE.");
}

/** A further label that an instance must have. No pair may get lost, which would select more. */
export function selector(text: string, earlier: Pairs = {}): Pairs {
  const [[key, value] = ["", ""]] = Object.entries(pair(text));
  // JavaScript drops this key when a message is decoded.
  if (key === "__proto__") throw new InvalidArgumentError("No label can have that key.");
  if (!Object.hasOwn(earlier, key) || earlier[key] === value) return { ...earlier, [key]: value };
  throw new InvalidArgumentError(`Every label must match, so give ${key} only once.`);
}
