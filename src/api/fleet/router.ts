// Contract A on a node of a fleet: each call goes to the node that has what it names. That node's guard
// checks it, so nothing here is shown or changed beyond the caller's project.
import { isMessage, type Message } from "@bufbuild/protobuf";
import { Code, type HandlerContext, type ServiceImpl } from "@connectrpc/connect";
import { LRUCache } from "lru-cache";
import { BaristaError } from "../../core/errors.js";
import { hasEnded } from "../../core/states.js";
import type { Fleet } from "../../fleet/fleet.js";
import { nodeIdOf } from "../../fleet/members.js";
import type { PeerCalls } from "../../fleet/peer-service.js";
import { headersFor, type Peer, Unreachable } from "../../fleet/peers.js";
import type { Demand } from "../../fleet/placement.js";
import { NameTaken } from "../../fleet/registry.js";
import {
  ErrorReason,
  MoveInstanceRequestSchema,
  NodeAgent,
  type Operation,
  OperationSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { DEFAULT_RESOURCES } from "../../instances/admission/spec-checks.js";
import { hasMemory } from "../../instances/snapshot-catalog.js";
import { idOf } from "../../journal/records.js";
import { type Addressee, addresseeOf } from "./addressee.js";
import { checkAgainstFleet, isChange, mayBeTaken } from "./fleet-checks.js";
import { fleetWideCalls } from "./fleet-wide.js";
import { type Handler, RoutedCall } from "./routed-call.js";

type Service = ServiceImpl<typeof NodeAgent>;

const MAX_PLACEMENTS = 3;
const LACK_OF_ROOM = [ErrorReason.RESOURCES_EXHAUSTED, ErrorReason.NODE_DRAINING];

export function routedService(local: Service, fleet: Fleet, peerCalls: PeerCalls): Service {
  const router = new Router(fleet, peerCalls);
  const routed = NodeAgent.methods.map((method) => {
    async function* replies(input: Parameters<Handler>[0], context: HandlerContext) {
      yield* router.serve(
        await RoutedCall.of(method, input, context, Reflect.get(local, method.localName)),
      );
    }
    const only: Handler = async (input, context) => {
      let reply: Message | undefined;
      for await (reply of replies(input, context));
      return reply as Message;
    };
    return [
      method.localName,
      ["unary", "client_streaming"].includes(method.methodKind) ? only : replies,
    ];
  });
  const service: Service = Object.fromEntries(routed);
  return { ...service, ...fleetWideCalls(local, service, fleet) };
}

class Router {
  /** Where the operations that have passed through here are. */
  readonly #operations = new LRUCache<string, Peer>({ max: 10_000 });

  constructor(
    private readonly fleet: Fleet,
    private readonly peerCalls: PeerCalls,
  ) {}

  async *serve(call: RoutedCall): AsyncGenerator<Message> {
    const { fleet } = this;
    const { caller, context } = call;
    const to = addresseeOf(call.request);
    const read = fleet.needs.journal.read.within(caller);
    // A move that is sent again must find its operation, which stays here when the instance has left.
    const earlier =
      isMessage(call.request, MoveInstanceRequestSchema) && read.operationWithKey(call.key);
    if (earlier && read.findInstance(earlier.operation.instanceId)?.hasLeft)
      return yield* call.here();
    for (;;) {
      const reached = await fleet.patiently(context.signal, async () => {
        const peer = await this.#ownerOf(call, to);
        return peer && { peer, api: await peer.api() };
      });
      if (reached) return yield* this.#there(call, reached.peer);
      const record = to.instance ? fleet.holdings.find(to.instance, read) : undefined;
      if (!record) return yield* this.#elsewhere(call, to);
      try {
        return yield* this.#here(call, to);
      } catch (error) {
        const mayFollow = !call.hasBegun && !to.fork && !to.create && !context.signal.aborted;
        if (!mayFollow || !(await fleet.hasLeftAfter(idOf(record), error, context.signal)))
          throw error;
      }
    }
  }

  async #ownerOf(
    { caller, context, method }: RoutedCall,
    { instance }: Addressee,
  ): Promise<Peer | undefined> {
    if (!instance) return undefined;
    const { recoverInstance, destroyInstance } = NodeAgent.method;
    const isRecovery = method === recoverInstance && caller.isAdmin;
    try {
      return await this.fleet.locate(caller, instance, context.signal);
    } catch (error) {
      const isHeld = BaristaError.from(error).reason === ErrorReason.INSTANCE_HELD;
      if (!isHeld || !(isRecovery || (method === destroyInstance && !caller.readOnly))) throw error;
      await this.fleet.recover(
        caller,
        instance,
        isRecovery ? "recover" : "destroy",
        context.signal,
      );
      return this.fleet.locate(caller, instance, context.signal);
    }
  }

  /** For a request that names no instance of the fleet. */
  async *#elsewhere(call: RoutedCall, to: Addressee): AsyncGenerator<Message> {
    const { journal, rowSync } = this.fleet.needs;
    const read = journal.read.within(call.caller);
    if (to.snapshot && !read.findTemplate(to.snapshot))
      await rowSync.sync(call.context.signal).catch(() => {});
    const template = to.snapshot ? read.findTemplate(to.snapshot) : undefined;
    const manifest = template && read.findSnapshot(template.snapshotId);
    if (call.hops > 0) return yield* this.#here(call, to);

    const { spec } = to.create ?? {};
    if (spec && spec.mounts.length === 0 && !call.caller.readOnly) {
      const demand = {
        runtime: spec.runtime,
        cpuClass: "",
        memMib: spec.resources?.memMib || BigInt(DEFAULT_RESOURCES.memMib),
      };
      return yield* this.#placed(call, to, demand);
    }
    if (
      to.fork &&
      !call.caller.readOnly &&
      manifest &&
      to.fork.mounts.length + manifest.instance.spec.mounts.length === 0
    ) {
      const { runtime, resources } = manifest.instance;
      const memMib = (to.fork.resources?.memMib || resources.memMib) * BigInt(to.fork.count || 1);
      const { cpuClass } = manifest.snapshot;
      return yield* this.#placed(call, to, {
        runtime,
        memMib,
        cpuClass: hasMemory(manifest) ? cpuClass : "",
      });
    }
    yield* to.isSought && !template ? this.#sought(call, to) : this.#here(call, to);
  }

  /** If no node has room, this one gives the refusal. */
  async *#placed(call: RoutedCall, to: Addressee, demand: Demand): AsyncGenerator<Message> {
    const { fleet } = this;
    const { nodeId, peers, journal, registry, members, sentForks } = fleet.needs;
    const { caller, context } = call;
    // A fork that is sent again must reach the node that it has reached before.
    const forkId = to.fork?.targetInstanceId || to.fork?.targets[0]?.instanceId;
    const isUnnamed = to.fork && !forkId;
    const earlier = isUnnamed ? await sentForks.find(call.key) : undefined;
    const other = earlier && earlier !== nodeId && (await members.get(earlier));
    if (other) return yield* this.#there(call, peers.to(other));
    if (earlier) return yield* this.#here(call, to);
    if (forkId && (await registry.find(caller, forkId))) {
      const peer = await fleet.locate(caller, forkId, context.signal);
      return yield* peer ? this.#there(call, peer) : this.#here(call, to);
    }

    for (const tried: string[] = []; tried.length < MAX_PLACEMENTS; ) {
      const member = await fleet.destinations.place(demand, tried);
      if (!member || nodeIdOf(member) === nodeId) break;
      tried.push(nodeIdOf(member));
      const peer = peers.to(member);
      try {
        await peer.api();
        const digest = to.create?.spec?.template?.oci?.digest ?? "";
        // It may have been built here, or fetched with this node's logins.
        if (journal.read.of(caller.project).projects.hasImage(digest)) {
          const image = await this.peerCalls.shareImage(
            { digest, project: caller.project },
            context,
          );
          await peer.fleet.takeImage(
            { ...image, names: [] },
            { headers: headersFor(), signal: context.signal },
          );
        }
        if (isUnnamed) await sentForks.note(call.key, nodeIdOf(member));
        return yield* this.#there(call, peer);
      } catch (error) {
        if (
          !(error instanceof Unreachable) &&
          !LACK_OF_ROOM.includes(BaristaError.from(error).reason)
        )
          throw error;
      }
    }
    if (isUnnamed) await sentForks.note(call.key, nodeId);
    yield* this.#here(call, to);
  }

  /** Asks one node after another, until one knows what the request names. */
  async *#sought(call: RoutedCall, to: Addressee): AsyncGenerator<Message> {
    const { fleet } = this;
    const known = this.#operations.get(
      String(Reflect.get(call.request ?? {}, "opId")).toUpperCase(),
    );
    if (known)
      return yield* this.#there(
        call,
        await fleet.patiently(call.context.signal, () => known.api().then(() => known)),
      );
    const isUnknown = (error: unknown) =>
      !call.hasBegun && BaristaError.from(error).code === Code.NotFound;
    try {
      return yield* this.#here(call, to);
    } catch (ownAnswer) {
      if (!isUnknown(ownAnswer)) throw ownAnswer;
      let silence: unknown;
      for (const member of await fleet.destinations.others()) {
        try {
          return yield* this.#there(call, fleet.needs.peers.to(member));
        } catch (error) {
          if (error instanceof Unreachable) silence = error;
          else if (!isUnknown(error)) throw error;
        }
      }
      throw silence ?? ownAnswer;
    }
  }

  async *#here(call: RoutedCall, to: Addressee): AsyncGenerator<Message> {
    const { fleet } = this;
    const read = fleet.needs.journal.read.within(call.caller);
    const record = to.instance ? fleet.holdings.find(to.instance, read) : undefined;
    await checkAgainstFleet(fleet, call, to, record);
    for await (const reply of call.here()) {
      if (isEnded(reply)) await fleet.afterOperation(reply, call.context.signal);
      // While etcd is down a change of a running instance holds here, and etcd catches up.
      if (record && isChange(call))
        await fleet.holdings.check(idOf(record)).catch((error) => {
          if (error instanceof NameTaken || mayBeTaken(record)) throw error;
        });
      yield reply;
    }
  }

  async *#there(call: RoutedCall, peer: Peer): AsyncGenerator<Message> {
    const { signal } = call.context;
    for await (const reply of call.on(peer, await peer.api())) {
      if (isMessage(reply, OperationSchema)) this.#operations.set(reply.opId, peer);
      // The caller will look for its new image here.
      if (
        isEnded(reply) &&
        reply.kind === "commit" &&
        reply.image &&
        call.hops === 0 &&
        !call.caller.readOnly
      ) {
        const request = { digest: reply.image.digest, project: reply.project };
        if (!this.fleet.needs.journal.read.of(reply.project).projects.hasImage(request.digest))
          await this.peerCalls.takeImage(
            await peer.fleet.shareImage(request, { headers: headersFor(), signal }),
            { signal },
          );
      }
      yield reply;
    }
  }
}

const isEnded = (reply: Message): reply is Operation =>
  isMessage(reply, OperationSchema) && hasEnded(reply);
