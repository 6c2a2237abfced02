import { createSocket } from "node:dgram";
import { once } from "node:events";
import { createServer, type Socket } from "node:net";
import { createSecureContext, type SecureContext } from "node:tls";
import { LRUCache } from "lru-cache";
import { required } from "../../core/required.js";
import type { ProxySettings } from "../../gen/barista/egress/v1/egress_pb.js";
import { libc } from "../../host/libc.js";
import { INNER_GATEWAY } from "../../network/inner-addresses.js";
import { DNS_PORT, PROXY_PORT } from "../../network/ports.js";
import { Range } from "../../network/range.js";
import { Subnet } from "../../network/subnet.js";
import { LEAF_DAYS, openAuthority } from "../authority.js";
import { Connection, type ConnectionNeeds } from "./connection.js";
import { Dialler } from "./dialler.js";
import { answerFor, type DnsNeeds, serveDnsStream } from "./dns.js";
import { Guests } from "./guests.js";
import { Lookups } from "./lookups.js";
import { breakOff } from "./splice.js";

/** For each instance. Each takes two descriptors, and some buffers. */
export const MAX_CONNECTIONS = 1024;
const MAX_LEAVES = 1024;
/** The node says when a sandbox ends. This is for one that ends while no node runs. */
const KEEP_ALIVE_MS = 10 * 60_000;
const [SOL_IP, SO_ORIGINAL_DST] = [0, 80];

/** Takes the connections and the questions that the firewall redirects. */
export async function openProxy(settings: ProxySettings) {
  const subnet = new Subnet(settings.cidr);
  const guests = new Guests();
  const lookups = new Lookups(settings.resolvers);
  const issue = await openAuthority(settings.authority);
  const leaves = new LRUCache<string, SecureContext>({
    max: MAX_LEAVES,
    ttl: (LEAF_DAYS / 2) * 86_400_000,
    ignoreFetchAbort: true,
    fetchMethod: async (name) => createSecureContext(await issue(name)),
  });
  const needs: ConnectionNeeds & DnsNeeds = {
    lookups,
    hasUpstreamProxy: settings.upstreamProxy !== "",
    dialler: new Dialler(settings, lookups),
    contextFor: async (name) => required(await leaves.fetch(name), "a host's certificate"),
  };
  // This loads the C library's binding, whose file only root may be able to read.
  libc();

  function accept(socket: Socket): void {
    socket.on("error", () => {});
    const guest = guests.at(socket.remoteAddress);
    const dialled = guest && originalDestination(socket);
    if (!dialled || guest.connections.size >= MAX_CONNECTIONS) return void breakOff(socket);
    const connection = new Connection(needs, guest, socket, dialled);
    guest.connections.add(connection);
    socket.once("close", () => guest.connections.delete(connection));
    const isNode =
      dialled.address === INNER_GATEWAY || subnet.range.holds(Range.parse(dialled.address));
    if (!isNode || dialled.port !== DNS_PORT) return void connection.serve();
    serveDnsStream(needs, guest, socket).then(
      () => socket.destroySoon(),
      () => socket.destroy(),
    );
  }

  const options = {
    allowHalfOpen: true,
    noDelay: true,
    keepAlive: true,
    keepAliveInitialDelay: KEEP_ALIVE_MS,
  };
  const tcp = createServer(options, accept).on("error", () => {});
  const udp = createSocket("udp4").on("error", () => {});
  udp.on("message", (query, { address, port }) => {
    const guest = guests.at(address);
    if (!guest) return;
    // A question that fails concerns only the guest that asked it.
    answerFor(needs, guest, query, "udp")
      .then((answer) => answer && udp.send(answer, port, address, () => {}))
      .catch(() => {});
  });

  return {
    guests,
    async listen(): Promise<void> {
      await once(udp.bind(PROXY_PORT, subnet.gateway), "listening");
      await once(
        tcp.listen({ port: PROXY_PORT, host: subnet.gateway, backlog: 4096 }),
        "listening",
      );
    },
    async stopListening(): Promise<void> {
      tcp.close();
      await once(udp.close(), "close");
    },
  };
}

/** What the guest has dialled, before the firewall redirected it. It is gone if the connection is. */
function originalDestination(socket: Socket): { address: string; port: number } | undefined {
  const { fd } = Reflect.get(socket, "_handle");
  const found = Buffer.alloc(16);
  try {
    libc().getsockopt(fd, SOL_IP, SO_ORIGINAL_DST, found, Int32Array.of(found.length));
  } catch {
    return undefined;
  }
  return { address: found.subarray(4, 8).join("."), port: found.readUInt16BE(2) };
}
