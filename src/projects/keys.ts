import { createHash, randomBytes } from "node:crypto";
import { create } from "@bufbuild/protobuf";
import { timestampFromMs, timestampMs } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import type { Clock } from "../core/clock.js";
import { BaristaError, invalid, notFound } from "../core/errors.js";
import { storedName } from "../core/names.js";
import { KEY_PREFIX } from "../core/projects.js";
import { type Caller, CallerSchema } from "../gen/barista/journal/v1/journal_pb.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Grant, type Key } from "../gen/barista/node/v1alpha1/projects_pb.js";
import type { Journal } from "../journal/journal.js";

const CALLER_PREFIX = "key ";
/** A timer cannot wait much longer. */
const LONGEST_WAIT_MS = 2 ** 30;

/** A key is 192 random bits, so a fast hash without salt is enough. */
const hashOf = (token: string) => createHash("sha256").update(token).digest("hex");

/** Makes, finds and revokes the projects' keys. */
export class Keys {
  /** The calls that keys have open. */
  readonly #open = new Map<AbortController, Caller>();

  constructor(
    private readonly journal: Journal,
    private readonly clock: Clock,
  ) {}

  create(asked: Key): Promise<{ key: Key; token: string }> {
    const name = storedName(asked.name, "a key");
    const project = storedName(asked.project, "a project");
    const unknown = asked.grants.find((grant) => !grant || !(grant in Grant));
    if (unknown !== undefined) throw invalid(`The grant ${unknown} is not known.`);
    const token = KEY_PREFIX + randomBytes(24).toString("hex");
    return this.journal.commit((tx) => {
      const key = { ...asked, name, project, createdAt: timestampFromMs(tx.nowMs) };
      if (endMsOf(key) <= tx.nowMs) throw invalid("The key would have expired already.");
      if (tx.read.of(project).projects.findKey(name)) {
        throw invalid(`Project ${project} has a key "${name}". Remove it, or choose another name.`);
      }
      tx.projects.addKey(key, hashOf(token));
      return { key, token };
    });
  }

  async revoke(project: string, typed: string): Promise<void> {
    const name = typed.trim().toLowerCase();
    await this.journal.commit((tx) => {
      const key = tx.read.of(project).projects.findKey(name);
      if (key) return tx.projects.deleteKey(key);
      throw notFound(`Project ${project} has no key "${name}". "barista key ls" lists them.`);
    });
    this.endCallsOf(project, name);
  }

  endCallsOf(project: string, name: string): void {
    for (const [call, caller] of this.#open) {
      if (caller.project === project && caller.name === CALLER_PREFIX + name)
        call.abort(keyHasEnded());
    }
  }

  /** Whose key this is, if it is one and has not expired. */
  callerWith(token: string): Caller | undefined {
    if (!token.startsWith(KEY_PREFIX)) return undefined;
    const key = this.journal.read.projects.keyWithHash(hashOf(token));
    if (!key || endMsOf(key) <= this.clock.now()) return undefined;
    const { project, readOnly, grants } = key;
    return create(CallerSchema, { name: CALLER_PREFIX + key.name, project, readOnly, grants });
  }

  /** Tells the caller's key from any other of its name. It is empty for a caller without a key, or whose key has ended. */
  stampOf({ name, project }: Caller): string {
    if (!name.startsWith(CALLER_PREFIX)) return "";
    const key = this.journal.read.of(project).projects.findKey(name.slice(CALLER_PREFIX.length));
    return key?.createdAt && endMsOf(key) > this.clock.now()
      ? String(timestampMs(key.createdAt))
      : "";
  }

  /** Gives a signal that aborts with the call's own, or when the caller's key is revoked or expires. */
  whileValid(caller: Caller, callEnded: AbortSignal): AbortSignal {
    if (!caller.name.startsWith(CALLER_PREFIX) || callEnded.aborted) return callEnded;
    const name = caller.name.slice(CALLER_PREFIX.length);
    const key = this.journal.read.of(caller.project).projects.findKey(name);
    // A request's body may arrive long after its headers were checked.
    const leftMs = key ? endMsOf(key) - this.clock.now() : 0;
    if (leftMs <= 0) throw keyHasEnded();
    const call = new AbortController();
    this.#open.set(call, caller);
    call.signal.addEventListener("abort", () => this.#open.delete(call));
    callEnded.addEventListener("abort", () => call.abort(callEnded.reason));
    if (leftMs < LONGEST_WAIT_MS) {
      this.clock.sleep(leftMs, call.signal).then(
        () => call.abort(keyHasEnded()),
        () => {},
      );
    }
    return call.signal;
  }
}

function endMsOf({ expiresAt }: Key): number {
  return expiresAt ? timestampMs(expiresAt) : Infinity;
}

function keyHasEnded(): BaristaError {
  const message = "The key has expired or was revoked. Ask the node's administrator for another.";
  return new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.Unauthenticated });
}
