import { create } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { invalid } from "../../core/errors.js";
import {
  type Bootstrap,
  type Hook,
  HookKind,
  type RunHookRequest,
  type RunHookResponse,
  RunHookResponseSchema,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { statusError } from "../errors.js";
import { runToEnd } from "./run-to-end.js";

const DEFAULT_TIMEOUT_MS = 30_000;
const MAX_QUEUED = 16;

/** Runs hooks one at a time. A run goes on to its end even if its caller goes away. */
export class Hooks {
  readonly #lastRuns = new Map<HookKind, { runId: string; result: Promise<RunHookResponse> }>();
  #queue: Promise<unknown> = Promise.resolve();
  #queued = 0;

  constructor(private readonly instance: Bootstrap) {}

  async run({ kind, runId, env, timeoutMs }: RunHookRequest): Promise<RunHookResponse> {
    const hook = this.#hookOf(kind);
    if (!hook?.cmd.length) return create(RunHookResponseSchema);
    const last = this.#lastRuns.get(kind);
    if (runId && last?.runId === runId) return last.result;
    if (this.#queued >= MAX_QUEUED) {
      const message = `${MAX_QUEUED} hooks are waiting to run. Try again when they have ended.`;
      throw statusError(Code.ResourceExhausted, message);
    }
    const limitMs = timeoutMs || hook.timeoutMs || DEFAULT_TIMEOUT_MS;
    const result = this.#queue.then(() => runToEnd(this.instance, { cmd: hook.cmd, env }, limitMs));
    this.#queued++;
    this.#queue = result.finally(() => this.#queued--);
    this.#lastRuns.set(kind, { runId, result });
    return result;
  }

  #hookOf(kind: HookKind): Hook | undefined {
    if (kind === HookKind.PRE_SNAPSHOT) return this.instance.preSnapshot;
    if (kind === HookKind.POST_RESTORE) return this.instance.postRestore;
    throw invalid(`There is no hook of kind ${kind}. Ask for PRE_SNAPSHOT or POST_RESTORE.`);
  }
}
