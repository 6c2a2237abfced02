import { messageOf } from "../core/errors.js";
import { Wakeup } from "../core/wakeup.js";
import type { CommandHandle } from "../sdk/index.js";
import { refusalOf, withoutEditorAccess } from "./editor-access.js";
import {
  encode,
  errorResponse,
  INTERNAL_ERROR,
  isRequest,
  type Line,
  type Message,
  readLines,
  send,
} from "./messages.js";
import type { TurnLease } from "./turn-lease.js";
import { Turns } from "./turns.js";
import { warn } from "./warn.js";
import type { Workspace } from "./workspace.js";

/** Carries messages between this process's stdio and an agent, and holds the lease during turns. */
export class Relay {
  readonly #turns: Turns;
  readonly #changed = new Wakeup();
  #holds = 0;

  constructor(
    private readonly agent: CommandHandle,
    private readonly lease: TurnLease,
    /** Without one, no message is changed or refused. */
    private readonly workspace: Workspace | undefined,
    answerTimeoutMs: number,
  ) {
    this.#turns = new Turns(answerTimeoutMs, () => void this.#settle());
  }

  /** Resolves at the end of the editor's messages. */
  async fromEditor(): Promise<void> {
    void this.#settle();
    for await (const line of readLines(process.stdin, "editor")) {
      await this.holding(() => this.#deliver(line));
    }
  }

  /** Resolves at the end of the agent's. */
  async fromAgent(): Promise<void> {
    for await (const { bytes, message } of readLines(this.agent.stdout, "agent")) {
      const refusal = message && this.workspace && refusalOf(message);
      // A banner or a stray log line would break the editor's parser.
      if (!message) await send(process.stderr, bytes);
      else if (!refusal) await this.#tellEditor(message, bytes);
      else if (isRequest(message)) await send(this.agent.stdin, encode(refusal));
    }
  }

  /** Keeps the lease from being released while some work goes on. */
  async holding<T>(work: () => Promise<T>): Promise<T> {
    this.#holds++;
    try {
      return await work();
    } finally {
      this.#holds--;
      void this.#settle();
    }
  }

  async untilIdle(): Promise<void> {
    while (this.#turns.isBusy) await this.#changed.wait();
  }

  /** Answers the editor's open requests, so that it can show why they failed. */
  async failOpenRequests(why: string): Promise<void> {
    for (const id of this.#turns.unansweredIds) await this.#fail(id, why);
  }

  async #deliver({ bytes, message }: Line): Promise<void> {
    if (message) this.#turns.noteFromEditor(message);
    let adapted = message;
    try {
      await this.lease.wake();
      if (message && this.workspace) {
        adapted = await this.workspace.forAgent(withoutEditorAccess(message));
      }
    } catch (error) {
      warn(messageOf(error));
      // The user can send a request again. Anything else waits until the instance runs.
      if (message && isRequest(message)) return this.#fail(message.id, messageOf(error));
    }
    await send(this.agent.stdin, adapted && adapted !== message ? encode(adapted) : bytes);
  }

  async #fail(id: unknown, why: string): Promise<void> {
    if (!this.#turns.unansweredIds.includes(id)) return;
    await this.#tellEditor(errorResponse(id, INTERNAL_ERROR, why));
  }

  async #tellEditor(message: Message, bytes = encode(message)): Promise<void> {
    const adapted = this.workspace?.forEditor(message) ?? message;
    this.#turns.noteFromAgent(message);
    void this.#settle();
    await send(process.stdout, adapted === message ? bytes : encode(adapted));
  }

  #settle(): Promise<void> {
    this.#changed.wake();
    return this.lease.want(this.#holds > 0 || this.#turns.isBusy);
  }
}
