import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { Wakeup } from "../../core/wakeup.js";
import type { Answer, QuestionSchema } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { statusError } from "../errors.js";

const MAX_OPEN = 64;

type Question = MessageInitShape<typeof QuestionSchema>;

interface Open {
  request: Question["request"];
  /** By the wall clock, which alone counts a pause on every runtime. */
  askedAtMs: number;
  settle(response: Answer["response"]): void;
}

/** The workload's calls, from when they are made until the node has answered. */
export class Questions {
  readonly #open = new Map<string, Open>();
  readonly #watchers = new Set<Wakeup>();

  /** The question stays open even if its caller disconnects. */
  async ask(request: Question["request"]) {
    if (this.#open.size >= MAX_OPEN) {
      const message = `${MAX_OPEN} calls are waiting for the node. Wait for their answers.`;
      throw statusError(Code.ResourceExhausted, message);
    }
    const response = await new Promise<Answer["response"]>((settle) => {
      // A fork copies the state of Node's random numbers, so it is the clocks that tell forks apart.
      const questionId = `${Date.now()}-${process.hrtime.bigint()}`;
      this.#open.set(questionId, { request, askedAtMs: Date.now(), settle });
      for (const watcher of this.#watchers) watcher.wake();
    });
    if (response.case !== "refusal") return response.value;
    throw statusError(response.value.code, response.value.message);
  }

  async *watch(closed: AbortSignal): AsyncGenerator<Question> {
    const wakeup = new Wakeup();
    const sent = new WeakSet<Open>();
    this.#watchers.add(wakeup);
    closed.addEventListener("abort", () => {
      this.#watchers.delete(wakeup);
      wakeup.wake();
    });
    while (!closed.aborted) {
      const [questionId, open] = [...this.#open].find(([, it]) => !sent.has(it)) ?? [];
      if (open) {
        sent.add(open);
        yield { questionId, request: open.request, ageMs: Date.now() - open.askedAtMs };
      } else {
        await wakeup.wait();
      }
    }
  }

  answer({ questionId, response }: Answer): void {
    this.#open.get(questionId)?.settle(response);
    this.#open.delete(questionId);
  }
}
