// Memory that release 0.1.0 booted does not have the inner addresses. It knows the address that its
// instance had then, and has sockets that are bound to it. When it runs at another one, as a fork does,
// its link gets rules of its own that exchange the two. Every other rule sees only the instance's own.
import { SOURCE_PRIORITY } from "./inner-addresses.js";
import { numberOf } from "./range.js";

export interface Link {
  /** The instance's address on the node's network. */
  address: string;
  /** The address that the guest knows as its own: INNER_ADDRESS, unless release 0.1.0 booted it. */
  guestAddress: string;
}

/** An nft script that replaces the table in one step. The links are given by their names. */
export function renderTranslations(table: string, links: Map<string, Link>): string {
  const empty = `add table ip ${table}\ndelete table ip ${table}\nadd table ip ${table}\n`;
  if (links.size === 0) return empty;
  const each = (render: (name: string, link: Link) => string, separator = ", ") =>
    [...links].map(([name, link]) => render(name, link)).join(separator);
  return `${empty}
table ip ${table} {
  ${each((name, link) => `chain ${name} {\n${rulesTowards(link)}\n}`, "\n")}
  chain from_forks {
    type filter hook prerouting priority ${SOURCE_PRIORITY}
    ip saddr set iifname map { ${each((name, { address }) => `"${name}" : ${address}`)} }
  }
  chain to_forks {
    type filter hook postrouting priority srcnat + 10
    oifname vmap { ${each((name) => `"${name}" : jump ${name}`)} }
  }
}
`;
}

/**
 * An ICMP error quotes the packet that it answers, and the guest must find its own address there.
 * nft does not mend ICMP's checksum, so two unused bytes make up for the change.
 */
function rulesTowards({ address, guestAddress }: Link): string {
  const [own, guest] = [numberOf(address), numberOf(guestAddress)];
  const makeUp = (((own - guest) % 0xffff) + 0xffff) % 0xffff;
  return `icmp type { destination-unreachable, time-exceeded } @th,160,32 set ${guest} @th,32,16 set ${makeUp}
ip daddr set ${guestAddress}`;
}
