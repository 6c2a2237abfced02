// Which addresses are walled off, and what opens them. The firewall applies this to what a guest sends
// directly, and the egress proxy to what it dials on a guest's behalf.
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { hasErrno } from "../core/errors.js";
import type { NetworkPolicy } from "../gen/barista/node/v1alpha1/network_pb.js";
import { Range } from "./range.js";

const LINK_LOCAL = Range.parse("169.254.0.0/16");

/** "This network", loopback, multicast and what is reserved. No policy opens them. */
export const NEVER_OPEN = ["0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3"].map(Range.parse);

/** With NEVER_OPEN, everything that is not the public internet. */
export const PRIVATE_RANGES = [
  "10.0.0.0/8",
  "100.64.0.0/10",
  // Azure serves its platform's secrets on this public address.
  "168.63.129.16/32",
  `${LINK_LOCAL}`,
  "172.16.0.0/12",
  "192.0.0.0/24",
  "192.168.0.0/16",
  "198.18.0.0/15",
].map(Range.parse);

/**
 * What an entry of `allow_nets` opens. A wide range must not also open the host itself, the siblings
 * or a cloud's metadata service, so each of those opens only to a range that singles it out.
 */
export function openingOf(net: string, subnet: Range) {
  const range = Range.parse(net);
  const spared = [subnet, LINK_LOCAL].filter((special) => !special.holds(range));
  return { range, spared, opensHost: range.size === 1 };
}

/** How a policy stands to an address: a rule opens or denies it, or else the default applies. */
export type Standing = "opened" | "denied" | "public" | "private" | "never";

export async function standingOf(
  address: string,
  { allowNets, denyNets }: NetworkPolicy,
  subnet: Range,
): Promise<Standing> {
  const target = Range.parse(address);
  const holdsIt = (range: Range) => range.holds(target);
  // The proxy's own address is no instance's, so a sibling is reached only directly.
  if ([...NEVER_OPEN, subnet].some(holdsIt)) return "never";
  if (denyNets.map(Range.parse).some(holdsIt)) return "denied";
  const isHost = await isHostAddress(address);
  const isOpened = allowNets
    .map((net) => openingOf(net, subnet))
    .some(
      ({ range, spared, opensHost }) =>
        holdsIt(range) && !spared.some(holdsIt) && (opensHost || !isHost),
    );
  if (isOpened) return "opened";
  return isHost || PRIVATE_RANGES.some(holdsIt) ? "private" : "public";
}

export function touchesWalls(range: Range, subnet?: Range): boolean {
  const walled = [...NEVER_OPEN, ...PRIVATE_RANGES, ...(subnet ? [subnet] : [])];
  return walled.some((it) => it.holds(range) || range.holds(it));
}

/** Whether opening the range would open nothing but the public internet. */
export async function isInternet(range: Range, subnet?: Range): Promise<boolean> {
  if (touchesWalls(range, subnet)) return false;
  return range.size > 1 || !(await isHostAddress(range.address(0)));
}

/** Only such an address can be a packet's source. A bind alone proves nothing under ip_nonlocal_bind. */
async function isHostAddress(address: string): Promise<boolean> {
  const socket = createSocket("udp4");
  try {
    await once(socket.bind(0, address), "listening");
    socket.connect(9, address);
    await once(socket, "connect");
    return true;
  } catch (error) {
    return !hasErrno(error, "EADDRNOTAVAIL", "ENETUNREACH", "EINVAL");
  } finally {
    socket.close();
  }
}
