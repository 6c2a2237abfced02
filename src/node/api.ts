import type { ServiceImpl } from "@connectrpc/connect";
import { LRUCache } from "lru-cache";
import { type GuardNeeds, guardedService } from "../api/guard.js";
import { inProcessTransport } from "../api/in-process.js";
import { type BuildNeeds, buildCalls } from "../builds/calls.js";
import { Connection } from "../client/connection.js";
import type { Shutdown } from "../core/shutdown.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import type { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";

/** Each key that builds, or uses E2B's API, has a connection of its own to the node. */
const MOST_CONNECTIONS = 256;

export type ApiParts = Omit<GuardNeeds, "buildCalls"> &
  BuildNeeds & {
    /** In a fleet, sends each call to the node that it is for. */
    route?(local: Api["service"]): Api["service"];
  };

/** Contract A, and connections to it for the node's own front ends. */
export interface Api {
  service: ServiceImpl<typeof NodeAgent>;
  connectionOf(caller: Caller): Connection;
}

export function openApi(parts: ApiParts, shutdown: Shutdown): Api {
  function connectionsTo(serviceOf: () => Api["service"]) {
    const connections = new LRUCache<string, Connection, Caller>({
      max: MOST_CONNECTIONS,
      memoMethod: (_, __, { context }) =>
        new Connection(inProcessTransport(serviceOf(), context, shutdown)),
    });
    return (caller: Caller): Connection =>
      connections.memo(JSON.stringify(caller), { context: caller });
  }
  // A build's steps stay on the node that has its cache.
  const localConnectionOf = connectionsTo(() => local);
  const local: Api["service"] = guardedService({
    ...parts,
    buildCalls: (caller) => buildCalls(parts, caller, localConnectionOf(caller)),
  });
  const service = parts.route?.(local) ?? local;
  return { service, connectionOf: connectionsTo(() => service) };
}
