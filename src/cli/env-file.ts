import { createReadStream } from "node:fs";
import type { Command } from "commander";
import { UsageError } from "./failure.js";
import { readText } from "./text-input.js";
import { each, variable } from "./values.js";

const SKIPPED = /^\s*(#.*)?$/s;
const ENTRY = /^\s*(?:export\s+)?([A-Za-z_][\w.-]*)(?:\s*=(.*)|\s*|\s+#.*)$/s;
const QUOTED = /^"((?:[^"\\]|\\.)*)"|^'([^']*)'/s;
const ESCAPES: Record<string, string> = { n: "\n", r: "\r", t: "\t" };

export interface EnvFlags {
  env?: Record<string, string>;
  envFile?: string[];
}

export function withEnvOptions(verb: Command): Command {
  return verb
    .option(
      "-e, --env <key[=value]>",
      "set a variable; KEY alone takes its value from this shell",
      variable,
    )
    .option(
      "--env-file <file>",
      "read variables from a file of KEY=VALUE lines; may be repeated",
      each(String),
    );
}

/** The variables that the flags give. A later file wins over an earlier one, and `-e` over all. */
export async function environmentOf({ env, envFile = [] }: EnvFlags) {
  const entries: [string, string][] = [];
  for (const path of envFile)
    entries.push(...parse(path, await readText(`--env-file ${path}`, createReadStream(path))));
  return { ...Object.fromEntries(entries), ...env };
}

/** No message quotes the file: even what looks like a name may be a piece of a secret. */
function* parse(path: string, text: string): Generator<[string, string]> {
  const lines = text.split(/\r\n?|\n/);
  const fault = (index: number, what: string) => new UsageError(`${path}:${index + 1}: ${what}`);
  const garbled = lines.findIndex((line) => line.includes("\0") || line.includes("\ufffd"));
  if (garbled >= 0) throw fault(garbled, "The encoding is not UTF-8. Save the file as UTF-8.");

  for (let at = 0; at < lines.length; at++) {
    const line = lines[at] ?? "";
    if (SKIPPED.test(line)) continue;
    const [, name, rest] = ENTRY.exec(line) ?? [];
    if (!name || name === "__proto__") {
      throw fault(at, 'Give KEY=VALUE, with a KEY of letters, digits, "_", "." and "-".');
    }
    if (rest === undefined) {
      const value = process.env[name];
      if (typeof value === "string") yield [name, value];
      else throw fault(at, "This variable is not set here. Export it, or give it as KEY=VALUE.");
    } else if (/^\s*["']/.test(rest)) {
      let source = rest.trimStart();
      if (!QUOTED.test(source)) source = [source, ...lines.slice(at + 1)].join("\n");
      const [whole, double, single = ""] = QUOTED.exec(source) ?? [];
      if (!whole) throw fault(at, "The quote that opens this value is never closed. Close it.");
      const [after = ""] = source.slice(whole.length).split("\n", 1);
      if (!SKIPPED.test(after)) {
        throw fault(at, "Text follows this value's closing quote. Put all of it in the quotes.");
      }
      at += whole.split("\n").length - 1;
      yield [name, double?.replace(/\\([nrt"\\$])/g, (_, it) => ESCAPES[it] ?? it) ?? single];
    } else {
      const value = rest.replace(/\s#.*/s, "").trim();
      if (/[\u00a0\u202f]/.test(value)) {
        throw fault(
          at,
          "The value has a no-break space. Retype it, or quote the value to keep it.",
        );
      }
      yield [name, value];
    }
  }
}
