import {
  type Client,
  createClient,
  createRouterTransport,
  type ServiceImpl,
} from "@connectrpc/connect";
import type { Shutdown } from "../core/shutdown.js";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { translateErrors } from "./server.js";

export type NodeClient = Client<typeof NodeAgent>;

/** Contract A without a socket. Its caller is not local, and so has no access to the host's images. */
export function inProcessClient(
  service: ServiceImpl<typeof NodeAgent>,
  shutdown: Shutdown,
): NodeClient {
  const interceptors = [translateErrors(shutdown), shutdown.refuseNewWork];
  const transport = createRouterTransport((router) => router.service(NodeAgent, service), {
    router: { interceptors, shutdownSignal: shutdown.ended },
  });
  return createClient(NodeAgent, transport);
}
