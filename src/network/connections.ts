// The host tracks every connection of a guest, in one table that all of its programs share.
import { messageOf } from "../core/errors.js";
import { readIfPresent } from "../host/files.js";
import { run } from "../host/programs.js";
import { PROXY_PORT, RELAY_PORT } from "./ports.js";

const MAX_OPEN = 2048;
const NEW_PER_SECOND = 100;
const NEW_AT_ONCE = 4096;
/** A lookup asks for two types of address on one connection. */
const QUESTIONS_PER_SECOND = 2 * NEW_PER_SECOND;
/** Keeps an entry that cannot be deleted from holding up a pause for ever. */
const MAX_SWEEPS = 256;
const COUNT_FILE = "/proc/sys/net/netfilter/nf_conntrack_count";
const SMALL_TABLE = 1000;

/**
 * An nft script that bounds each guest's share. It keeps the counts that the table has. A closed
 * connection is tracked for two more minutes without being counted, which is why there is a rate.
 * DNS has a rate too, since the relay makes a connection of the host's for every question.
 */
export function renderConnectionLimits(table: string, linkPrefix: string): string {
  const rule = `add rule inet ${table} count iifname "${linkPrefix}*" ct state new`;
  const tooFast = (rate: number) => `limit rate over ${rate}/second burst ${NEW_AT_ONCE} packets`;
  const isQuestion = `iifname "${linkPrefix}*" udp dport { ${RELAY_PORT}, ${PROXY_PORT} }`;
  return `
add table inet ${table}
add set inet ${table} open { type ipv4_addr; flags dynamic; size 65536; }
add set inet ${table} recent { type ipv4_addr; flags dynamic; timeout 1m; size 65536; }
add chain inet ${table} count { type filter hook prerouting priority mangle + 1; }
flush chain inet ${table} count
${rule} update @recent { ip saddr ${tooFast(NEW_PER_SECOND)} } drop
${rule} add @open { ip saddr ct count over ${MAX_OPEN} } reject
add set inet ${table} asking { type ipv4_addr; flags dynamic; timeout 1m; size 65536; }
add chain inet ${table} questions { type filter hook input priority filter; }
flush chain inet ${table} questions
add rule inet ${table} questions ${isQuestion} update @asking { ip saddr ${tooFast(QUESTIONS_PER_SECOND)} } drop
`;
}

/** A TCP connection as the guest sees it, before any translation of the host's. */
export interface Connection {
  guestPort: number;
  peer: string;
  peerPort: number;
}

/** The TCP connections from and to an address, except those that have not begun or have closed in order. */
export async function listConnections(address: string): Promise<Connection[]> {
  // Each listing walks all of the table's buckets, so a table with few entries is listed once, whole.
  const isSmall = Number(await readIfPresent(COUNT_FILE)) <= SMALL_TABLE;
  const filters = isSmall ? [[]] : ["--orig-src", "--reply-src"].map((side) => [side, address]);
  const listings = filters.map((filter) =>
    run("conntrack", ["--dump", "--proto", "tcp", ...filter]),
  );
  const entries = (await Promise.all(listings)).join("").split("\n");
  // An entry has the addresses and the ports of each direction.
  return entries
    .filter((entry) => !/ (SYN_SENT|TIME_WAIT) /.test(entry))
    .flatMap((entry) => [...entry.matchAll(/src=(\S+) dst=(\S+) sport=(\d+) dport=(\d+)/g)])
    .filter(([, source]) => source === address)
    .map(([, , peer = "", from, to]) => ({ guestPort: Number(from), peer, peerPort: Number(to) }));
}

/** Forgets the connections from and to an address, which would let their peers reach its next owner. */
export async function forgetConnections(address: string): Promise<void> {
  await Promise.all(["--orig-src", "--reply-src"].map((side) => forget(side, address)));
}

async function forget(side: string, address: string): Promise<void> {
  for (let sweep = 1; ; sweep++) {
    try {
      await run("conntrack", ["--delete", side, address]);
      return;
    } catch (error) {
      const message = messageOf(error);
      if (/\b0 flow entries/.test(message)) return;
      // conntrack 1.4.7 stops at a connection that ended after it was listed, and leaves the rest.
      if (!/such conntrack doesn't exist/.test(message) || sweep === MAX_SWEEPS) throw error;
    }
  }
}
