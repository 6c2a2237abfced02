import { readFileSync } from "node:fs";
import { messageOf } from "../core/errors.js";
import { printable } from "../core/printable.js";
import type { Barista, InstanceHandle, Operation, OperationOptions } from "../sdk/index.js";
import { UsageError } from "./failure.js";
import { operationJson } from "./json.js";
import { Progress } from "./progress.js";

export interface GlobalFlags {
  node?: string;
  tokenFile?: string;
  caFile?: string;
  strict?: boolean;
  json: boolean;
}

/** What the verbs share: the client, and how results are printed. */
export class Context {
  constructor(private readonly flags: GlobalFlags) {}

  get json(): boolean {
    return this.flags.json;
  }

  async client(): Promise<Barista> {
    const { Barista } = await import("../sdk/index.js");
    const { node, tokenFile, caFile, strict } = this.flags;
    try {
      return new Barista({
        node,
        caFile,
        ...(strict && { busyTimeoutMs: 0, strictStates: true }),
        token: tokenFile === undefined ? undefined : readToken(tokenFile),
      });
    } catch (caught) {
      throw new UsageError(messageOf(caught));
    }
  }

  async instance(idOrName: string): Promise<InstanceHandle> {
    return (await this.client()).connect(idOrName);
  }

  /** Prints a result on stdout: as one line of JSON under `--json`, and otherwise as text. */
  print(json: unknown, text: string): void {
    const line = this.flags.json ? JSON.stringify(json) : text;
    if (line) process.stdout.write(`${line}\n`);
  }

  /** Prints a remark for people on stderr, which under `--json` holds nothing but JSON. */
  note(text: string): void {
    if (!this.flags.json) process.stderr.write(`${printable(text)}\n`);
  }

  /**
   * Shows the progress of the operations that `work` submits. Then it prints the text that `work`
   * returns, if any, or under `--json` the last operation, also one that failed. `subject` tells it
   * apart from other work that goes on at the same time.
   */
  async follow(
    work: (options: OperationOptions) => Promise<string | Operation>,
    subject?: string,
  ): Promise<void> {
    const progress = new Progress(process.stderr, this.flags.json, subject);
    let last: Operation | undefined;
    const onProgress = (operation: Operation) => {
      last = operation;
      progress.show(operation);
    };
    try {
      const result = await work({ onProgress }).finally(() => progress.clear());
      this.print(last && operationJson(last), typeof result === "string" ? result : "");
    } catch (caught) {
      if (last?.error) this.print(operationJson(last), "");
      throw caught;
    }
  }
}

function readToken(file: string): string {
  let token: string;
  try {
    token = readFileSync(file, "utf8").trim();
  } catch (caught) {
    throw new Error(`The token cannot be read from ${file} (${messageOf(caught)}).`);
  }
  if (!token) throw new Error(`${file} is empty. The token is in the node's DATA_DIR/token.`);
  return token;
}
