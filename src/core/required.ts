/** Unwraps a value that the node's own invariants guarantee, such as a field that it stored. */
export function required<T>(value: T | undefined, what: string): T {
  if (value === undefined) throw new Error(`Invariant broken: ${what} is missing.`);
  return value;
}
