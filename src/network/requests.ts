// The netlink requests that a sandbox's start needs. rtnetlink(7) describes their fields.
import { attribute, type Request, text, uint16, uint32 } from "../host/netlink.js";

const RTM = { newLink: 16, newAddress: 20, newRoute: 24, newNeighbour: 28 };
const NLM_F = { replace: 0x100, exclusive: 0x200, create: 0x400 };
const IFLA = { address: 1, name: 3, info: 18, perFamily: 26, group: 27, namespaceFd: 28 };
const IFLA_INFO = { kind: 1, data: 2 };
const VETH_INFO_PEER = 1;
const IFLA_INET6_ADDR_GEN_MODE = 8;
const IN6_ADDR_GEN_MODE_NONE = 1;
const IFF_UP = 1;
const IFA_LOCAL = 2;
const RTA = { destination: 1, link: 4, gateway: 5, source: 7 };
const RT = { mainTable: 254, madeAtBoot: 3, anywhere: 0, onLink: 253, unicast: 1 };
const NDA = { destination: 1, mac: 2 };
const NUD_PERMANENT = 0x80;
const AF_INET = 2;
const AF_INET6 = 10;

const NFT_MSG_GETTABLE = (10 << 8) | 1;
const NFTA_TABLE_NAME = 1;
const NFT_FAMILIES: Record<string, number> = { inet: 1, ip: 2 };

interface End {
  name: string;
  mac: string;
}

/** Makes a pair of links, with the peer in the network namespace that has this descriptor. */
export function addVeth(end: End, peer: End, namespaceFd: number): Request {
  const describe = ({ name, mac }: End) => [
    ...linkNamed(name),
    attribute(IFLA.address, macOf(mac)),
  ];
  const inNamespace = attribute(IFLA.namespaceFd, uint32(namespaceFd));
  const info = attribute(
    IFLA.info,
    attribute(IFLA_INFO.kind, text("veth")),
    attribute(IFLA_INFO.data, attribute(VETH_INFO_PEER, ...describe(peer), inNamespace)),
  );
  return {
    purpose: `make the link ${end.name}`,
    type: RTM.newLink,
    flags: NLM_F.create | NLM_F.exclusive,
    body: [...describe(end), info],
  };
}

export function setMac(link: string, mac: string): Request {
  return changeLink(link, "set the address of", attribute(IFLA.address, macOf(mac)));
}

export function setGroup(link: string, group: number): Request {
  return changeLink(link, "set the group of", attribute(IFLA.group, uint32(group)));
}

/** Keeps the kernel from giving the link an IPv6 address when it comes up. */
export function forgoIpv6(link: string): Request {
  const mode = attribute(IFLA_INET6_ADDR_GEN_MODE, Buffer.of(IN6_ADDR_GEN_MODE_NONE));
  const change = attribute(IFLA.perFamily, attribute(AF_INET6, mode));
  // A kernel that was booted with ipv6.disable=1 does not know the family.
  return { ...changeLink(link, "turn IPv6 off on", change), harmless: "EAFNOSUPPORT" };
}

export function raise(link: string): Request {
  return { purpose: `bring up ${link}`, type: RTM.newLink, body: linkNamed(link, IFF_UP) };
}

export function addAddress(linkIndex: number, address: string): Request {
  return {
    purpose: `add the address ${address}`,
    type: RTM.newAddress,
    flags: NLM_F.create | NLM_F.exclusive,
    body: [Buffer.of(AF_INET, 32, 0, 0), uint32(linkIndex), attribute(IFA_LOCAL, ipOf(address))],
  };
}

/** Routes one address to the link. `source` is what the host then calls itself there. */
export function routeTo(linkIndex: number, address: string, source?: string): Request {
  const attributes = [attribute(RTA.destination, ipOf(address))];
  if (source) attributes.push(attribute(RTA.source, ipOf(source)));
  return route(`route ${address}`, linkIndex, { bits: 32, scope: RT.onLink }, attributes);
}

export function routeAllVia(linkIndex: number, gateway: string): Request {
  const via = attribute(RTA.gateway, ipOf(gateway));
  return route("add the default route", linkIndex, { bits: 0, scope: RT.anywhere }, [via]);
}

export function fixNeighbour(linkIndex: number, address: string, mac: string): Request {
  const fields = [Buffer.of(AF_INET, 0, 0, 0), uint32(linkIndex), uint16(NUD_PERMANENT), uint16(0)];
  return {
    purpose: `add the neighbour ${address}`,
    type: RTM.newNeighbour,
    flags: NLM_F.create | NLM_F.replace,
    body: [...fields, attribute(NDA.destination, ipOf(address)), attribute(NDA.mac, macOf(mac))],
  };
}

/** Takes a table's family and name, as in "inet filter". It fails with ENOENT if there is no such table. */
export function findTable(table: string): Request {
  const [family = "", name = ""] = table.split(" ");
  return {
    purpose: `find the nftables table ${name}`,
    type: NFT_MSG_GETTABLE,
    body: [Buffer.of(NFT_FAMILIES[family] ?? 0, 0, 0, 0), attribute(NFTA_TABLE_NAME, text(name))],
  };
}

function route(
  purpose: string,
  linkIndex: number,
  { bits, scope }: { bits: number; scope: number },
  attributes: Buffer[],
): Request {
  const fields = Buffer.of(AF_INET, bits, 0, 0, RT.mainTable, RT.madeAtBoot, scope, RT.unicast);
  return {
    purpose,
    type: RTM.newRoute,
    flags: NLM_F.create | NLM_F.replace,
    body: [fields, uint32(0), attribute(RTA.link, uint32(linkIndex)), ...attributes],
  };
}

function changeLink(link: string, verb: string, change: Buffer): Request {
  return { purpose: `${verb} ${link}`, type: RTM.newLink, body: [...linkNamed(link), change] };
}

/** The flags are given twice: as their values, and as those that are to change. */
function linkNamed(name: string, flags = 0): Buffer[] {
  return [Buffer.alloc(8), uint32(flags), uint32(flags), attribute(IFLA.name, text(name))];
}

const ipOf = (address: string) => Buffer.from(address.split(".").map(Number));
const macOf = (mac: string) => Buffer.from(mac.replaceAll(":", ""), "hex");
