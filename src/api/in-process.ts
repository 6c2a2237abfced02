import {
  createRouterTransport,
  type Interceptor,
  type ServiceImpl,
  type Transport,
} from "@connectrpc/connect";
import type { Shutdown } from "../core/shutdown.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { callerOfCall, interceptorsOf } from "./server.js";

/** Contract A without a socket, for one caller. */
export function inProcessTransport(
  service: ServiceImpl<typeof NodeAgent>,
  caller: Caller,
  shutdown: Shutdown,
): Transport {
  const asCaller: Interceptor = (next) => (request) => {
    request.contextValues.set(callerOfCall, caller);
    return next(request);
  };
  return createRouterTransport((router) => router.service(NodeAgent, service), {
    router: {
      interceptors: [asCaller, ...interceptorsOf(shutdown)],
      shutdownSignal: shutdown.ended,
    },
  });
}
