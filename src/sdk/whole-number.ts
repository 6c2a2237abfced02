import { invalid } from "../core/errors.js";

/** Checks a numeric option, which the wire would otherwise refuse without naming it. */
export function wholeNumber(name: string, value = 0, max = 2 ** 32 - 1): number {
  if (Number.isInteger(value) && value >= 0 && value <= max) return value;
  throw invalid(`${name} is ${value}. Give a whole number, or leave it out for the default.`);
}

export function wholeBigInt(name: string, value?: number): bigint {
  return BigInt(wholeNumber(name, value, Number.MAX_SAFE_INTEGER));
}
