// Readers for the values of options. The parser puts the option's name before their messages.
import { InvalidArgumentError } from "commander";

const MAX_UINT32 = 2 ** 32 - 1;

export function wholeNumber(min: number, max = MAX_UINT32): (text: string) => number {
  return (text) => {
    const value = /^\s*\d+\s*$/.test(text) ? Number(text) : Number.NaN;
    if (value >= min && value <= max) return value;
    const range = max === MAX_UINT32 ? `from ${min} up` : `from ${min} to ${max}`;
    throw new InvalidArgumentError(`Give a whole number ${range}, without a unit.`);
  };
}

export function trueOrFalse(text: string): boolean {
  const word = text.trim().toLowerCase();
  if (word === "true" || word === "false") return word === "true";
  throw new InvalidArgumentError("Give true or false.");
}

/** Makes an option one that may be repeated. */
export function each<T>(read: (text: string) => T): (text: string, earlier?: T[]) => T[] {
  return (text, earlier = []) => [...earlier, read(text)];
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
