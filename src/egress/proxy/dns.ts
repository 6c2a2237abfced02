// Answers guests' lookups, but only for the names that their rules allow.
import type { Socket } from "node:net";
import dnsPacket, { type Question } from "dns-packet";
import { hostName } from "../../network/domains.js";
import { connectToResolver, HEADER_BYTES } from "../../network/resolvers.js";
import type { Guest } from "./guests.js";
import { addressesIn, type Lookups, queryFor } from "./lookups.js";
import { checkName } from "./route.js";

/** Further questions are dropped, and clients repeat them. */
const MAX_OPEN_PER_GUEST = 256;
/** One for IPv4 and one for IPv6. The firewall limits the rate of connections, and so of these. */
const MAX_PER_STREAM = 2;
const MAX_QUERY_BYTES = 1024;
const IDLE_TIMEOUT_MS = 30_000;
const NO_SUCH_NAME = 3;
const ANSWER_FLAGS = dnsPacket.RECURSION_DESIRED | dnsPacket.RECURSION_AVAILABLE;
/** Its bits for an answer and for the kind of query are all clear in an ordinary question. */
const FLAGS_AT = 2;
const [QUESTIONS_AT, ANSWERS_AT, ADDITIONALS_AT] = [4, 6, 10];

/**
 * Behind an upstream proxy, a host often resolves no public name. The guest then gets this address, which
 * RFC 7600 sets aside as a dummy, and its connection is made by its name alone.
 */
export const STAND_IN_ADDRESS = "192.0.0.8";

export interface DnsNeeds {
  lookups: Lookups;
  hasUpstreamProxy: boolean;
}

/** The one question of a query, or nothing if it is not an ordinary query. Nothing after it is read. */
export function questionIn(query: Buffer): Question | undefined {
  if (query.length <= HEADER_BYTES || query.length > MAX_QUERY_BYTES) return undefined;
  if (query.readUInt8(FLAGS_AT) & 0xf8 || query.readUInt16BE(QUESTIONS_AT) !== 1) return undefined;
  try {
    return dnsPacket.decode(Buffer.from(query).fill(0, ANSWERS_AT, HEADER_BYTES)).questions?.[0];
  } catch {
    return undefined;
  }
}

/** It gives nothing for a query that is to be dropped. */
export async function answerFor(needs: DnsNeeds, guest: Guest, query: Buffer, over: "udp" | "tcp") {
  const asked = questionIn(query);
  if (!asked || guest.openQuestions >= MAX_OPEN_PER_GUEST) return undefined;
  const reply = { type: "response", id: query.readUInt16BE(0), flags: ANSWER_FLAGS } as const;
  const noSuchName = () =>
    dnsPacket.encode({ ...reply, flags: ANSWER_FLAGS | NO_SUCH_NAME, questions: [asked] });
  const name = hostName(asked.name);
  if (!name) return noSuchName();
  try {
    checkName(guest.rules.network, name);
  } catch (refusal) {
    guest.noteFailure({ name, address: "", port: 0, protocol: "dns" }, refusal);
    return noSuchName();
  }

  const question = { name, type: asked.type };
  guest.openQuestions++;
  const asking =
    over === "tcp"
      ? askOverTcp(needs.lookups, question)
      : needs.lookups.ask(question, query.readUInt16BE(ADDITIONALS_AT) > 0);
  const answer = await asking.finally(() => guest.openQuestions--);
  const addresses = asked.type === "A" ? addressesIn(answer) : [];
  if (needs.hasUpstreamProxy && addresses.length === 0 && ["A", "AAAA"].includes(asked.type)) {
    const standIn = { type: "A", name: asked.name, ttl: 0, data: STAND_IN_ADDRESS } as const;
    const answers = asked.type === "A" ? [standIn] : [];
    return dnsPacket.encode({ ...reply, questions: [asked], answers });
  }
  for (const address of addresses) guest.noteLookup(address, name);
  // A client may check that it gets its own letter case back.
  const spelled = dnsPacket.encode({ questions: [asked] }).subarray(HEADER_BYTES);
  if (answer.readUInt16BE(QUESTIONS_AT) === 1) spelled.copy(answer, HEADER_BYTES);
  answer.writeUInt16BE(reply.id);
  return answer;
}

/** Clients come over TCP when an answer did not fit in a datagram. */
export async function serveDnsStream(needs: DnsNeeds, guest: Guest, socket: Socket): Promise<void> {
  socket.setTimeout(IDLE_TIMEOUT_MS, () => socket.destroy());
  let answered = 0;
  for await (const query of messagesIn(socket.iterator({ destroyOnReturn: false }))) {
    const answer = await answerFor(needs, guest, query, "tcp");
    if (!answer) return;
    socket.write(framed(answer));
    if (++answered === MAX_PER_STREAM) return;
  }
}

async function askOverTcp(lookups: Lookups, question: Question): Promise<Buffer> {
  const resolver = await connectToResolver(await lookups.resolvers());
  resolver.setTimeout(IDLE_TIMEOUT_MS, () => resolver.destroy());
  resolver.write(framed(queryFor(question, false)));
  for await (const answer of messagesIn(resolver)) return answer;
  throw new Error("The resolver has closed the connection.");
}

function framed(message: Buffer): Buffer {
  return Buffer.concat([Buffer.of(message.length >> 8, message.length), message]);
}

async function* messagesIn(pieces: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  let rest = Buffer.alloc(0);
  for await (const piece of pieces) {
    rest = Buffer.concat([rest, piece]);
    while (rest.length >= 2 && rest.length >= 2 + rest.readUInt16BE(0)) {
      const end = 2 + rest.readUInt16BE(0);
      yield rest.subarray(2, end);
      rest = rest.subarray(end);
    }
  }
}
