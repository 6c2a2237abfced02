// Asks the host's resolvers on a guest's behalf, as a program of the host would. Questions and
// answers pass as they are, so split DNS, DNSSEC and every type of record stay the resolver's business.
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { connect, isIP, isIPv6, type Socket } from "node:net";
import { setTimeout } from "node:timers/promises";
import { withDeadline } from "../core/deadline.js";
import { DNS_PORT } from "./ports.js";

export const HEADER_BYTES = 12;
/** After this long the next resolver is asked too. A guest's C library waits 5 s in all. */
const HEAD_START_MS = 2000;
const TIMEOUT_MS = 10_000;
const IS_ANSWER = 0x8000;
const RESULT_BITS = 0xf;
const [SERVER_FAILURE, NOT_IMPLEMENTED, REFUSED] = [2, 4, 5];

/** The resolvers that the host uses just now. A VPN or a new lease can change them at any time. */
export async function hostResolvers(): Promise<string[]> {
  const text = await readFile("/etc/resolv.conf", "utf8").catch(() => "");
  const listed = [...text.matchAll(/^nameserver[ \t]+([^\s#;]+)/gm)].map(([, it = ""]) => it);
  const resolvers = listed.filter((address) => isIP(address));
  // The C library falls back on this one too.
  return resolvers.length > 0 ? resolvers : ["127.0.0.1"];
}

/** The first useful answer, or else one that reports a failure. */
export async function askResolvers(question: Buffer, resolvers: string[]): Promise<Buffer> {
  const failure = Buffer.from(question);
  failure.writeUInt16BE((question.readUInt16BE(2) & ~RESULT_BITS) | IS_ANSWER | SERVER_FAILURE, 2);
  return firstOf(resolvers, (resolver, signal) => ask(question, resolver, signal)).catch(
    () => failure,
  );
}

/** A TCP connection to the first resolver that takes one. */
export function connectToResolver(resolvers: string[]): Promise<Socket> {
  return firstOf(resolvers, async (host, signal) => {
    const socket = connect({ host, port: DNS_PORT, allowHalfOpen: true }).on("error", () => {});
    await once(socket, "connect", { signal }).catch((error) => {
      socket.destroy();
      throw error;
    });
    return socket;
  });
}

/** Tries each resolver once the one before has failed or is slow, and takes the first result. */
async function firstOf<T>(
  resolvers: string[],
  attempt: (resolver: string, signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const done = new AbortController();
  return withDeadline(TIMEOUT_MS, done.signal, async (signal) => {
    async function from([resolver, ...rest]: string[]): Promise<T> {
      signal.throwIfAborted();
      if (resolver === undefined) throw new Error("No resolver is left.");
      const tried = attempt(resolver, signal);
      const failed = tried.then(() => new Promise(() => {}), Boolean);
      const slow = setTimeout(HEAD_START_MS, undefined, { signal });
      return Promise.any([tried, Promise.race([failed, slow]).then(() => from(rest))]);
    }
    return from(resolvers).finally(() => done.abort());
  });
}

async function ask(question: Buffer, resolver: string, signal: AbortSignal): Promise<Buffer> {
  // Each question has a socket, and so a random port, of its own.
  const socket = createSocket(isIPv6(resolver) ? "udp6" : "udp4").on("error", () => {});
  try {
    socket.connect(DNS_PORT, resolver);
    await once(socket, "connect", { signal });
    socket.send(question, (error) => error && socket.emit("error", error));
    const [answer] = (await once(socket, "message", { signal })) as [Buffer];
    const result = answer.readUInt16BE(2) & RESULT_BITS;
    if (![SERVER_FAILURE, NOT_IMPLEMENTED, REFUSED].includes(result)) return answer;
    throw new Error(`${resolver} could not answer.`);
  } finally {
    socket.close();
  }
}
