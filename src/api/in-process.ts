import { createRouterTransport, type ServiceImpl, type Transport } from "@connectrpc/connect";
import type { Shutdown } from "../core/shutdown.js";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { interceptorsOf } from "./server.js";

/** Contract A without a socket. Its caller is not local, and so has no access to the host's images. */
export function inProcessTransport(
  service: ServiceImpl<typeof NodeAgent>,
  shutdown: Shutdown,
): Transport {
  return createRouterTransport((router) => router.service(NodeAgent, service), {
    router: { interceptors: interceptorsOf(shutdown), shutdownSignal: shutdown.ended },
  });
}
