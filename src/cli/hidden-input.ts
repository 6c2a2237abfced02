import { createInterface } from "node:readline";
import { Writable } from "node:stream";
import { exitCodeFor } from "../core/exit-code.js";
import { readText } from "./text-input.js";

/** Reads a value that must not show in a list of processes, in a shell's history or on the screen. */
export async function readHidden(prompt: string): Promise<string> {
  if (!process.stdin.isTTY) return (await readText("stdin", process.stdin)).trim();
  const nowhere = new Writable({ write: (_chunk, _encoding, done) => done() });
  const lines = createInterface({ input: process.stdin, output: nowhere, terminal: true });
  lines.once("SIGINT", () => process.exit(exitCodeFor("SIGINT")));
  process.stderr.write(prompt);
  let line = "";
  for await (line of lines) break;
  lines.close();
  process.stderr.write("\n");
  return line.trim();
}
