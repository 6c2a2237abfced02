// A fork's memory knows its parent's address, and has sockets that are bound to it. So the guest
// keeps that one, and the host's end of its link exchanges it for the fork's own. Every other rule,
// and the tracking of connections, sees only the fork's own.

/** An instance's two addresses, which differ only for a fork. */
export interface Link {
  address: string;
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
    type filter hook prerouting priority raw - 2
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

function numberOf(address: string): number {
  return Buffer.from(address.split(".").map(Number)).readUInt32BE();
}
