import { readFileSync } from "node:fs";
import { formatAddress, parseAddress } from "../core/address.js";
import { messageOf } from "../core/errors.js";
import { printable } from "../core/printable.js";
import type {
  Barista,
  BaristaOptions,
  InstanceHandle,
  Operation,
  OperationOptions,
} from "../sdk/index.js";
import { UsageError } from "./failure.js";
import { operationJson } from "./json.js";
import { Progress } from "./progress.js";
import { type Login, readLogin } from "./saved-login.js";

export interface GlobalFlags {
  node?: string;
  tokenFile?: string;
  caFile?: string;
  project?: string;
  strict?: boolean;
  json: boolean;
}

/** What the verbs share: the client, and how results are printed. */
export class Context {
  constructor(readonly flags: GlobalFlags) {}

  get json(): boolean {
    return this.flags.json;
  }

  /** `login` takes the place of the saved one, and of the options that name a node. */
  async client(login?: Login, more: BaristaOptions = {}): Promise<Barista> {
    const { Barista } = await import("../sdk/index.js");
    const { project, strict } = this.flags;
    try {
      const queueing = strict && { busyTimeoutMs: 0, strictStates: true };
      return new Barista({ ...(login ?? (await this.#access())), project, ...queueing, ...more });
    } catch (caught) {
      throw new UsageError(messageOf(caught));
    }
  }

  /** The token of --token-file, if that is given. */
  tokenFromFile(): string | undefined {
    return this.flags.tokenFile === undefined ? undefined : readToken(this.flags.tokenFile);
  }

  /** Options and variables come before the saved login, whose key goes to no node but its own. */
  async #access(): Promise<Partial<Login>> {
    const { BARISTA_NODE, BARISTA_TOKEN, BARISTA_CA_FILE } = process.env;
    const { node = BARISTA_NODE || undefined, caFile = BARISTA_CA_FILE || undefined } = this.flags;
    const token = this.tokenFromFile() ?? (BARISTA_TOKEN || undefined);
    const saved = await readLogin();
    if (!saved || (node !== undefined && formatAddress(parseAddress(node)) !== saved.node))
      return { node, token, caFile };
    return { node: saved.node, token: token ?? saved.token, caFile: caFile ?? saved.caFile };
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
