// Asks the host's resolvers, for guests and for the proxy itself.
import { randomInt } from "node:crypto";
import dnsPacket, { type Question } from "dns-packet";
import { LRUCache } from "lru-cache";
import { askResolvers, hostResolvers } from "../../network/resolvers.js";

const MAX_CACHED = 4096;
const MAX_CACHED_SECONDS = 30;
/** An answer of this size travels in one packet on any path. */
const LARGEST_ANSWER_BYTES = 1232;

export class Lookups {
  readonly #cache = new LRUCache<string, string[]>({ max: MAX_CACHED, ttl: 1 });

  /** If there are no `resolvers`, the host's own are used. */
  constructor(private readonly given: string[]) {}

  resolvers(): Promise<string[]> {
    return this.given.length > 0 ? Promise.resolve(this.given) : hostResolvers();
  }

  async ask(question: Question, takesLargeAnswer = true): Promise<Buffer> {
    const answer = await askResolvers(queryFor(question, takesLargeAnswer), await this.resolvers());
    const records = question.type === "A" ? addressRecordsIn(answer) : [];
    const seconds = Math.min(MAX_CACHED_SECONDS, ...records.map(({ ttl = 0 }) => ttl));
    if (records.length > 0 && seconds > 0)
      this.#cache.set(question.name, addressesIn(answer), { ttl: seconds * 1000 });
    return answer;
  }

  async addressesOf(name: string): Promise<string[]> {
    return this.#cache.get(name) ?? addressesIn(await this.ask({ name, type: "A" }));
  }
}

/** The query is made anew, so that no other part of a guest's can carry data out. */
export function queryFor({ name, type }: Question, takesLargeAnswer: boolean): Buffer {
  const noOptions = { extendedRcode: 0, ednsVersion: 0, flags: 0, flag_do: false, options: [] };
  const size = {
    type: "OPT",
    name: ".",
    udpPayloadSize: LARGEST_ANSWER_BYTES,
    ...noOptions,
  } as const;
  return dnsPacket.encode({
    type: "query",
    id: randomInt(2 ** 16),
    flags: dnsPacket.RECURSION_DESIRED,
    questions: [{ name, type }],
    additionals: takesLargeAnswer ? [{ ...size, options: [] }] : [],
  });
}

export function addressesIn(answer: Buffer): string[] {
  return addressRecordsIn(answer).map(({ data }) => data);
}

function addressRecordsIn(answer: Buffer) {
  try {
    return (dnsPacket.decode(answer).answers ?? []).flatMap((it) => (it.type === "A" ? [it] : []));
  } catch {
    return [];
  }
}
