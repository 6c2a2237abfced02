// A guest's packets cannot be sent on to every resolver: one that is bound to the device `lo`, as
// systemd's is, never gets a packet from another link, and one on IPv6 cannot get it at all.
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { createServer, type Socket } from "node:net";
import { pipeline } from "node:stream/promises";
import { RELAY_PORT } from "../ports.js";
import { Range } from "../range.js";
import { askResolvers, connectToResolver, HEADER_BYTES, hostResolvers } from "../resolvers.js";
import type { HelperSettings } from "./settings.js";

/** Questions and connections that wait for a resolver. Further ones are dropped, and clients repeat them. */
const MAX_OPEN_PER_GUEST = 256;
const MAX_OPEN = 4096;
const IDLE_TIMEOUT_MS = 30_000;

/** Passes the guests' questions to the resolvers, over UDP and TCP. */
export async function relayDns({ gateway, cidr, resolvers: given }: HelperSettings): Promise<void> {
  const subnet = Range.parse(cidr);
  const openByGuest = new Map<string, number>();
  let open = 0;

  async function admit(guest: string, work: (resolvers: string[]) => Promise<void>) {
    const held = openByGuest.get(guest) ?? 0;
    if (!subnet.holds(Range.parse(guest)) || held >= MAX_OPEN_PER_GUEST || open >= MAX_OPEN) return;
    openByGuest.set(guest, held + 1);
    open++;
    try {
      await work(given.length > 0 ? given : await hostResolvers());
    } finally {
      openByGuest.set(guest, (openByGuest.get(guest) ?? 1) - 1);
      open--;
    }
  }

  const udp = createSocket("udp4").on("message", (question, { address, port }) => {
    if (question.length < HEADER_BYTES) return;
    admit(address, async (resolvers) => {
      udp.send(await askResolvers(question, resolvers), port, address, ignore);
    }).catch(ignore);
  });
  const tcp = createServer({ allowHalfOpen: true }, (guest) => {
    guest.on("error", ignore).setTimeout(IDLE_TIMEOUT_MS, () => guest.destroy());
    admit(guest.remoteAddress ?? "", (resolvers) => join(guest, resolvers))
      .catch(ignore)
      .finally(() => guest.destroy());
  });
  await once(udp.bind(RELAY_PORT, gateway), "listening");
  await once(tcp.listen(RELAY_PORT, gateway), "listening");
  udp.on("error", ignore);
  tcp.on("error", ignore);
}

async function join(guest: Socket, resolvers: string[]): Promise<void> {
  const resolver = await connectToResolver(resolvers);
  await Promise.all([pipeline(guest, resolver), pipeline(resolver, guest)]).finally(() =>
    resolver.destroy(),
  );
}

/** A question that fails concerns only the guest that asked it. */
function ignore(): void {}
