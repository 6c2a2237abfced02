import type { IncomingMessage, ServerResponse } from "node:http";
import { messageOf } from "../core/errors.js";
import { PORT_MARK } from "../core/http-headers.js";
import { HOPS_HEADER, LOOPBACK_HEADER } from "../core/peer-headers.js";
import { DEFAULT_PROJECT } from "../core/projects.js";
import { isSameSecret } from "../core/same-secret.js";
import { displayName } from "../core/states.js";
import { PortAccess } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { OpenRequests } from "../instances/open-requests.js";
import type { Journal } from "../journal/journal.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import type { Keys } from "../projects/keys.js";
import type { Uses } from "../sleep/uses.js";
import type { Waker } from "../sleep/waker.js";
import type { Connections } from "./connections.js";
import { type Endpoints, findPort, publishedPort } from "./endpoints.js";
import { type Exchange, forward, isGrpc, wantsHttp2 } from "./forward.js";
import { forwardHttp2 } from "./forward-http2.js";
import type { Ports } from "./ports.js";
import { Refusal, type Reword, refuse } from "./refusal.js";
import type { Relay } from "./relay.js";
import { comesFromLoopback, takeTokens } from "./tokens.js";

/** For each instance. Requests that wait for it to wake count too. */
const MAX_OPEN_REQUESTS = 2048;

export interface GatewayNeeds {
  journal: Journal;
  keys: Pick<Keys, "callerWith">;
  waker: Waker;
  uses: Uses;
  requests: OpenRequests;
  ports: Ports;
}

export interface GatewaySettings {
  endpoints: Endpoints;
  /** The node's own token, which opens every instance's ports. */
  nodeToken: string;
  listensOnLoopback: boolean;
  /** Absent on a lone node. */
  relay?: Relay;
}

/** One request for a port of an instance. */
export interface PortRequest {
  request: IncomingMessage;
  response: ServerResponse;
  target: { instance: string; port: number };
  isUpgrade: boolean;
  /** Its answer, if its router has found a fault. */
  refusal?: Refusal;
  reword?: Reword;
}

/** Takes requests to the ports that instances publish, and wakes the instances for them. */
export class Gateway {
  readonly #openRequests = new Map<string, number>();

  constructor(
    private readonly needs: GatewayNeeds,
    private readonly settings: GatewaySettings,
  ) {}

  /** It never rejects: a failure is the answer. */
  async serve(call: PortRequest): Promise<void> {
    const closed = new AbortController();
    // The default reason is an error, whose stack trace every request would pay for.
    call.response.once("close", () => closed.abort("closed"));
    try {
      if (call.refusal) throw call.refusal;
      const { record, wakes, cookie } = this.#authorize(call);
      this.#countOpen(record, closed.signal);
      await this.#wakeAndForward(call, record, { wakes, cookie }, closed.signal).catch((error) =>
        this.#follow({ ...call, cookie }, record, error, closed.signal),
      );
    } catch (caught) {
      refuse(call.response, caught, call.reword);
    }
  }

  /** The instance may have moved while the request waited for it, or may have room only elsewhere. */
  async #follow(
    call: PortRequest & { cookie?: string },
    record: InstanceRecord,
    failure: unknown,
    signal: AbortSignal,
  ): Promise<void> {
    const { relay, endpoints } = this.settings;
    const id = idOf(record);
    // A refusal comes only once the request has been sent.
    if (
      !relay ||
      failure instanceof Refusal ||
      !(await relay.fleet.hasLeftAfter(id, failure, signal))
    )
      throw failure;
    call.request.headers["barista-token"] = endpoints.tokenOf(id, record.instance.project);
    if (!(await relay.pass(call, id))) throw failure;
  }

  /** A client without a token cannot tell a private instance from a missing one, and wakes neither. */
  #authorize({ request, target }: PortRequest) {
    const { endpoints, nodeToken, listensOnLoopback } = this.settings;
    const { read } = this.needs.journal;
    const found = read.findInstance(target.instance);
    const access = found && findPort(found, target.port)?.access;
    const project = found?.instance.project ?? DEFAULT_PROJECT;
    const own = endpoints.tokenOf(found ? idOf(found) : "", project);
    const { isValid, cookie } = takeTokens(request, own, (token) => {
      if (isSameSecret(token, nodeToken)) return "opens";
      const caller = this.needs.keys.callerWith(token);
      if (!caller) return undefined;
      return found && caller.project === project && !caller.readOnly ? "opens" : "does not open";
    });
    // Every user of the host is on its loopback, and they are not all in one project.
    const isTrusted = comesFromLoopback(request, listensOnLoopback) && project === DEFAULT_PROJECT;
    const isOpen = access === PortAccess.PUBLIC || (isTrusted && access !== PortAccess.PRIVATE);
    if (!isOpen && !isValid) {
      const message = `This port needs its instance's token, which "barista url INSTANCE PORT --token" prints. Send it in the header Barista-Token.`;
      throw new Refusal(401, message);
    }
    const record = found ?? read.instance(target.instance);
    return { record, cookie, wakes: !publishedPort(record, target.port).neverWakes };
  }

  #countOpen(record: InstanceRecord, until: AbortSignal): void {
    const id = idOf(record);
    const add = (step: number) => {
      const count = (this.#openRequests.get(id) ?? 0) + step;
      if (count > 0) this.#openRequests.set(id, count);
      else this.#openRequests.delete(id);
    };
    if ((this.#openRequests.get(id) ?? 0) >= MAX_OPEN_REQUESTS) {
      const message = `The gateway has ${MAX_OPEN_REQUESTS} requests open for ${displayName(record.instance)}. Try again when some have ended.`;
      throw new Refusal(429, message);
    }
    add(1);
    until.addEventListener("abort", () => add(-1));
  }

  async #wakeAndForward(
    call: PortRequest,
    record: InstanceRecord,
    { wakes, cookie }: { wakes: boolean; cookie?: string },
    closed: AbortSignal,
  ): Promise<void> {
    const { port } = call.target;
    const name = displayName(record.instance);
    const cancel = new AbortController();
    const cutOff = () =>
      new Refusal(502, `The request was cut off: ${name} was paused or stopped.`);
    const open = { isEndless: false, cut: () => cancel.abort(cutOff()) };
    closed.addEventListener("abort", () => call.response.writableFinished || cancel.abort());

    const wakeReason = wakes ? `a request to port ${port}` : undefined;
    const use = {
      action: "pass a request to",
      wakeReason,
      needsReady: true,
      // An upgraded connection cannot be left unattended while its answer waits.
      beginsEarly: !call.isUpgrade,
      signal: closed,
    };
    const { connections, resumed } = await this.needs.waker.whenRunning(
      idOf(record),
      use,
      (running, resumed) => {
        this.needs.requests.add(idOf(running), open, closed);
        return { connections: this.needs.ports.of(running), resumed };
      },
    );
    const onEndless = () => {
      open.isEndless = true;
    };
    const onInput = () => closed.aborted || this.needs.uses.noteWork(idOf(record));
    const host = record.instance.policy?.hostHeader.replaceAll(PORT_MARK, String(port));
    const exchange = { ...call, host, cookie, signal: cancel.signal, resumed, onEndless, onInput };
    await pass(exchange, connections, port).catch(async (error) => {
      const wasCancelled = cancel.signal.aborted;
      cancel.abort();
      // A resume that has failed is the better explanation.
      await resumed;
      if (wasCancelled) throw cancel.signal.reason;
      const message = `Port ${port} of ${name} gave no answer: ${messageOf(error)}. "barista logs" shows the workload's output.`;
      throw new Refusal(502, message, { cause: error });
    });
  }
}

async function pass(exchange: Exchange, connections: Connections, port: number): Promise<void> {
  const { request } = exchange;
  for (const name of [HOPS_HEADER, LOOPBACK_HEADER]) delete request.headers[name];
  const session = wantsHttp2(request) && (await connections.http2.to(port, isGrpc(request)));
  return session ? forwardHttp2(exchange, session) : forward(exchange, connections, port);
}
