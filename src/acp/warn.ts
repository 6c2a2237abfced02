import { printable } from "../core/printable.js";

/** Editors keep an agent's stderr in a log, where the bridge's own remarks must stand out. */
export function warn(text: string): void {
  process.stderr.write(`barista acp: ${printable(text)}\n`);
}
