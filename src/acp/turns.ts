import { fieldsOf, isRequest, type Message } from "./messages.js";

/** The agent's requests that a person answers. */
const QUESTIONS: unknown[] = ["session/request_permission", "elicitation/create"];
const WORKING: unknown[] = ["running", "requires_action"];
const ENDS_SESSION: unknown[] = ["session/close", "session/delete"];
/** A longer delay would overflow the timer and fire at once. */
const MAX_DELAY_MS = 2 ** 31 - 1;

interface Turn {
  sessionId: unknown;
}

interface Question {
  /** Those that were open in its session when it was asked. */
  turns: Turn[];
  isOverdue: boolean;
  timer: NodeJS.Timeout;
}

/** Tells from the messages whether the agent has work to do. */
export class Turns {
  /** The editor's requests that have no response yet, by their id. */
  readonly #requests = new Map<unknown, Turn>();
  /** From ACP 2 on, a prompt is answered at once, and the agent reports each session's state. */
  readonly #workingSessions = new Map<unknown, Turn>();
  readonly #questions = new Map<unknown, Question>();

  constructor(
    /** How long a turn that waits for a person still counts as work. */
    private readonly answerTimeoutMs: number,
    private readonly onOverdue: () => void,
  ) {}

  get isBusy(): boolean {
    const overdue = [...this.#questions.values()].filter(({ isOverdue }) => isOverdue);
    return this.#open.some((turn) => !overdue.some(({ turns }) => turns.includes(turn)));
  }

  get unansweredIds(): unknown[] {
    return [...this.#requests.keys()];
  }

  noteFromEditor(message: Message): void {
    const { id, method } = message;
    const { sessionId } = fieldsOf(message.params);
    if (isRequest(message)) this.#requests.set(id, { sessionId });
    if (method === undefined) this.#forgetQuestion(id);
    if (ENDS_SESSION.includes(method)) this.#workingSessions.delete(sessionId);
  }

  noteFromAgent(message: Message): void {
    const { id, method } = message;
    const { sessionId, update } = fieldsOf(message.params);
    const { sessionUpdate, state } = fieldsOf(update);
    if (method === undefined) this.#requests.delete(id);
    if (QUESTIONS.includes(method)) this.#ask(id, sessionId);
    if (method !== "session/update" || sessionUpdate !== "state_update") return;
    if (!WORKING.includes(state)) this.#workingSessions.delete(sessionId);
    else if (!this.#workingSessions.has(sessionId)) {
      this.#workingSessions.set(sessionId, { sessionId });
    }
  }

  get #open(): Turn[] {
    return [...this.#requests.values(), ...this.#workingSessions.values()];
  }

  #ask(id: unknown, sessionId: unknown): void {
    this.#forgetQuestion(id);
    const expire = () => {
      question.isOverdue = true;
      this.onOverdue();
    };
    const question = {
      turns: this.#open.filter((turn) => turn.sessionId === sessionId),
      isOverdue: false,
      timer: setTimeout(expire, Math.min(this.answerTimeoutMs, MAX_DELAY_MS)),
    };
    this.#questions.set(id, question);
  }

  #forgetQuestion(id: unknown): void {
    clearTimeout(this.#questions.get(id)?.timer);
    this.#questions.delete(id);
  }
}
