// Reads a Dockerfile into stages, and refuses what is not served before any of it runs.
import { type DockerfileInstruction, parseDockerfileAst, ShellLex } from "../core/docker-syntax.js";
import { BaristaError, invalid, messageOf } from "../core/errors.js";
import { TimeBudget } from "./time-budget.js";

const MAX_BYTES = 1 << 20;
const MAX_INSTRUCTIONS = 1000;

/** Each instruction that is served, with its flags. */
const FLAGS: Record<string, string[]> = {
  ...Object.fromEntries(
    "ARG CMD ENTRYPOINT ENV EXPOSE LABEL MAINTAINER SHELL STOPSIGNAL USER VOLUME WORKDIR"
      .split(" ")
      .map((name) => [name, []]),
  ),
  ADD: ["chown", "chmod", "exclude", "link"],
  COPY: ["from", "chown", "chmod", "exclude", "link", "parents"],
  FROM: ["platform"],
  HEALTHCHECK: ["interval", "timeout", "start-period", "start-interval", "retries"],
  RUN: ["mount", "network"],
};

export type Instruction = DockerfileInstruction;

export type Lexer = Pick<ShellLex, "processWord" | "processWords">;

export interface Stage {
  /** In lower case. */
  name?: string;
  from: Instruction;
  instructions: Instruction[];
}

export class Dockerfile {
  /** The ARG instructions before the first stage. */
  readonly globalArgs: Instruction[] = [];
  readonly stages: Stage[] = [];
  readonly budget = new TimeBudget();
  readonly #escapeToken: string;

  constructor(text: string) {
    if (text.length > MAX_BYTES) throw invalid(`A Dockerfile has at most ${MAX_BYTES} bytes.`);
    const { instructions, escapeToken } = parse(text);
    if (instructions.length > MAX_INSTRUCTIONS)
      throw invalid(`A Dockerfile has at most ${MAX_INSTRUCTIONS} instructions.`);
    this.#escapeToken = escapeToken;
    for (const instruction of instructions) {
      try {
        this.#add(instruction);
      } catch (error) {
        throw failureAt(instruction, error);
      }
    }
    if (this.stages.length === 0) throw invalid("The Dockerfile has no FROM. Begin with one.");
  }

  /** Reads words as Docker does: it fills variables in, and takes quotes away unless they are to stay. */
  lexer(env: Record<string, string>, { keepsQuotes = false } = {}): Lexer {
    const options = { env: new Map(Object.entries(env)), skipUnsetEnv: false };
    const lexer = new ShellLex(this.#escapeToken, { ...options, skipProcessQuotes: keepsQuotes });
    return {
      processWord: (word) => checkLength(this.budget.spend(() => lexer.processWord(word))),
      processWords: (word) => this.budget.spend(() => lexer.processWords(word)).map(checkLength),
    };
  }

  #add(instruction: Instruction): void {
    const { name, flags, args } = instruction;
    if (!Object.hasOwn(FLAGS, name))
      throw invalid(`The instruction ${name} is not served. Leave it out.`);
    const unknown = flags.map(splitFlag).find(([flag]) => !FLAGS[name]?.includes(flag));
    if (unknown) throw invalid(`${name} --${unknown[0]} is not served. Leave it out.`);
    if (args.length === 0 && !instruction.json) throw invalid(`${name} needs an argument.`);
    const stage = this.stages.at(-1);
    if (name === "FROM") this.#addStage(instruction);
    else if (stage) stage.instructions.push(instruction);
    else if (name === "ARG") this.globalArgs.push(instruction);
    else throw invalid("Only ARG may come before the first FROM.");
  }

  #addStage(from: Instruction): void {
    const [, as, name] = from.args.map((it) => it.toLowerCase());
    if (from.args.length !== (as === "as" ? 3 : 1))
      throw invalid("Write FROM IMAGE, or FROM IMAGE AS NAME.");
    if (name && this.stages.some((it) => it.name === name))
      throw invalid(`Two stages are named ${name}.`);
    this.stages.push({ name, from, instructions: [] });
  }
}

/** Variables that name each other can double with each line. */
export function checkLength(text: string): string {
  if (text.length <= MAX_BYTES) return text;
  throw invalid(`A value, or all of an image's settings, may have at most ${MAX_BYTES} bytes.`);
}

function parse(text: string) {
  try {
    // A line of a here-document would keep its carriage return, which no shell expects.
    return parseDockerfileAst(text.replaceAll("\r\n", "\n"));
  } catch (error) {
    throw invalid(`The Dockerfile cannot be read: ${messageOf(error)}.`);
  }
}

function splitFlag(flag: string): [name: string, value: string] {
  const [, name = "", value = "true"] = /^-*([^=]*)(?:=(.*))?$/s.exec(flag) ?? [];
  return [name.toLowerCase(), value];
}

/** Each value that a flag is given. */
export function flagValues({ flags }: Instruction, name: string, lexer: Lexer): string[] {
  return flags
    .map(splitFlag)
    .flatMap(([flag, value]) => (flag === name ? lexer.processWord(value) : []));
}

/** Says where in the Dockerfile something has gone wrong, unless the error does. */
export function failureAt({ startLine, original }: Instruction, caught: unknown): BaristaError {
  const { reason, message, code } = BaristaError.from(caught);
  const where = `Line ${startLine} of the Dockerfile, "${original.slice(0, 80)}": `;
  return new BaristaError(reason, /^Line \d+ of/.test(message) ? message : where + message, {
    code,
  });
}
