// Every guest boots with the same address and the same gateway, so that its memory can run at any
// address on any node. The host's end of its link exchanges the guest's address for the instance's
// own, which is all that the other rules and the tracking of connections see.
//
// The rules are the same for all links, and read the instance's address from the link's group. So a
// launch changes no rule, which would cost a process and a wait for the kernel.
import { ADDRESS_SHIFT, hasFlag, INNER } from "./link-group.js";
import { numberOf } from "./range.js";
import type { Subnet } from "./subnet.js";

/**
 * These are in 192.0.0.0/29, which RFC 7335 reserves for addresses that are translated before they
 * leave a host. No LAN, VPN, container network or metadata service is there, and it is not link-local.
 * No instance has ever had the first as its own, since that would be one of the node's addresses.
 */
export const INNER_ADDRESS = "192.0.0.2";
/** It is also the guest's resolver, and its way to the host's ports. */
export const INNER_GATEWAY = "192.0.0.1";

/**
 * The priority at which a guest's source is translated. The kernel joins fragments at -400, by their
 * addresses and whatever their link, and must not take two guests' fragments for those of one packet.
 */
export const SOURCE_PRIORITY = -402;

/** The types of ICMP error. */
const DESTINATION_UNREACHABLE = 3;
const TIME_EXCEEDED = 11;
/** Where an ICMP error has the addresses of the packet that it quotes, in bits. */
const QUOTED_SOURCE = 160;
const QUOTED_DESTINATION = 192;

/** Chains for a table of the `inet` family. A packet that passes them twice is changed only once. */
export function renderInnerAddresses(linkPrefix: string, subnet: Subnet): string {
  const isFromInner = `iifname "${linkPrefix}*" ${hasFlag("iifgroup", INNER)}`;
  const isToInner = `oifname "${linkPrefix}*" ${hasFlag("oifgroup", INNER)}`;
  // nft cannot use a group as an address, so the address is put together bit by bit.
  const copyBits = Array.from({ length: 32 - subnet.range.prefix }, (_, n) => {
    const isSet = hasFlag("iifgroup", 1 << (ADDRESS_SHIFT + n));
    return `${isSet} ip saddr set ip saddr | ${1 << n}`;
  });
  return `
  chain from_inner {
    type filter hook prerouting priority ${SOURCE_PRIORITY}
    ${isFromInner} ip saddr ${INNER_ADDRESS} goto set_outer_source
  }
  chain set_outer_source {
    ip saddr set ${subnet.address(0)}
    ${copyBits.join("\n")}
    ${translateQuote("from guest", DESTINATION_UNREACHABLE, subnet)}
  }
  chain to_inner {
    type filter hook postrouting priority srcnat + 10
    ${isToInner} ip daddr != ${INNER_ADDRESS} goto set_inner_destination
  }
  chain set_inner_destination {
    ${translateQuote("to guest", DESTINATION_UNREACHABLE, subnet)}
    ${translateQuote("to guest", TIME_EXCEEDED, subnet)}
    ip daddr set ${INNER_ADDRESS}
  }
  # A guest has a route of its own to its gateway, so a VPN in it does not take its answers to the node.
  chain come_from_inner_gateway {
    type nat hook postrouting priority srcnat - 1
    ${isToInner} ip saddr ${subnet.gateway} ct state new snat ip to ${INNER_GATEWAY}
  }`;
}

/**
 * The rule that translates the guest's address in the packet that an ICMP error quotes. Without it
 * the receiver would not find the socket that the error is for.
 *
 * nft updates ICMP's checksum only when it writes a field that it has a name for, and the quote has
 * none. So the rule borrows the MTU field, and makes a change to it by name that is as large as the
 * change to the address. All its other writes are by offset, and leave the checksum alone.
 */
function translateQuote(way: "to guest" | "from guest", type: number, subnet: Subnet): string {
  const at = way === "to guest" ? QUOTED_SOURCE : QUOTED_DESTINATION;
  const [typeField, mtu, high, low] = ["@th,0,8", "@th,48,16", `@th,${at},16`, `@th,${at + 16},16`];
  const inner = numberOf(INNER_ADDRESS);
  // An outer address begins as the subnet does, and its lower half is in the IP header.
  const outerHigh = numberOf(subnet.gateway) >>> 16;
  const outerLow = way === "to guest" ? "@nh,144,16" : "@nh,112,16";
  // The checksum adds up words of 16 bits modulo 0xffff. With this, outerHigh adds up to `inner`.
  const innerRest = (inner - outerHigh) % 0xffff;
  const [before, after, newHigh, newLow] =
    way === "to guest"
      ? [outerLow, innerRest, inner >>> 16, inner & 0xffff]
      : [innerRest, outerLow, outerHigh, outerLow];
  return [
    `meta l4proto icmp ${typeField} ${type}`,
    // Only this type has the field. Its value waits in the old address.
    `${typeField} set ${DESTINATION_UNREACHABLE} ${high} set ${mtu}`,
    `${mtu} set ${before} icmp mtu set ${after}`,
    `${typeField} set ${type} ${mtu} set ${high}`,
    `${high} set ${newHigh} ${low} set ${newLow}`,
  ].join(" ");
}
