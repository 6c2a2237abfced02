import { BaristaError } from "../../src/core/errors.js";
import { ErrorReason } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../../src/journal/queries.js";
import type { Node } from "./node.js";
import type { World } from "./world.js";

export interface Request {
  verb: keyof Node["verbs"];
  init: object;
  /** How long it may wait behind other operations. */
  queueMs?: number;
  /** Equal requests have equal texts. */
  text: string;
}

export function request(verb: Request["verb"], init: object): Request {
  const json = JSON.stringify(init, (_, value) => (typeof value === "bigint" ? `${value}` : value));
  return { verb, init, text: `${verb} ${json}` };
}

interface Key {
  first: Request;
  /** The calls that were not refused. A node that dies leaves its callers in doubt. */
  unrefused: number;
  accepted?: { opId: string; text: string };
}

/** Submits requests without waiting for them, and holds the node to what idempotency keys promise. */
export class Client {
  readonly keys = new Map<string, Key>();

  constructor(
    private readonly world: World,
    private readonly read: Queries,
  ) {}

  send(node: Node, sent: Request, key = `key-${this.keys.size}`): void {
    const { world } = this;
    const known = this.keys.get(key) ?? { first: sent, unrefused: 0 };
    this.keys.set(key, known);
    const isReplay = known.accepted?.text === sent.text;
    const wasRefused = known.first !== sent ? false : known.unrefused === 0;
    const sentMs = world.clock.now();
    known.unrefused++;
    world.note(`SEND ${key} ${sent.text}${sent.queueMs ? ", queued" : ""}`);

    const onAccepted = ({ opId }: { opId: string }) => {
      if (known.accepted) world.reach("a replay gets the same operation");
      else if (!wasRefused) world.reach("a key is accepted at a later try");
      known.accepted ??= { opId, text: sent.text };
      world.demand(known.accepted.opId === opId, `${key} has given two operations.`);
      world.demand(known.accepted.text === sent.text, `${key} was accepted for two requests.`);
    };
    const onRefused = (caught: unknown) => {
      const { reason, message } = BaristaError.from(caught);
      world.note(`REFUSED ${key}: ${message}`);
      world.reach(
        message.includes("idempotency") ? "a reused key is refused" : ErrorReason[reason],
      );
      const mayWait = !!sent.queueMs && reason === ErrorReason.CONCURRENT_OPERATION;
      const hasWaited = world.clock.now() - sentMs >= (sent.queueMs ?? 0);
      const isTimeout = mayWait && !message.startsWith("Cancelled");
      if (isTimeout) world.reach("a request times out in the queue");
      world.demand(!isTimeout || hasWaited, `${key} is refused before its time in the queue.`);
      world.demand(!isReplay, `A replay of ${key} is refused.`);
      const isExpected = caught instanceof BaristaError || message.includes("simulated");
      world.demand(isExpected, `${key} is refused with ${caught}`);
      if (--known.unrefused > 0) return;
      world.demand(!this.read.operationWithKey(key), `${key} is refused, and yet stored.`);
    };
    track(
      node,
      node.engine
        .submit(node.verbs[sent.verb], sent.init, { key, queueMs: sent.queueMs })
        .then(onAccepted, onRefused),
    );
  }

  /** Every operation that was acknowledged is still there. */
  checkKeys(): void {
    for (const [key, { accepted }] of this.keys) {
      const stored = accepted && this.read.operationWithKey(key)?.operation.opId;
      this.world.demand(stored === accepted?.opId, `The operation of ${key} is lost.`);
    }
  }
}

/** Counts a call as open until the node has answered it. */
export function track(node: Node, call: Promise<unknown>): void {
  node.openCalls++;
  void call.finally(() => node.openCalls--);
}
