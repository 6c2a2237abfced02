// The parsers that face the guest, given real messages that are cut up, bent, or endless.
import { once } from "node:events";
import { createServer as createHttpServer } from "node:http";
import { type AddressInfo, connect, createServer } from "node:net";
import { Duplex, PassThrough } from "node:stream";
import { buffer } from "node:stream/consumers";
import { setImmediate } from "node:timers/promises";
import { connect as connectTls } from "node:tls";
import { create } from "@bufbuild/protobuf";
import dnsPacket from "dns-packet";
import fc from "fast-check";
import { LRUCache } from "lru-cache";
import { expect, onTestFinished, test } from "vitest";
import { MAX_HEADER_BYTES } from "../../core/http-headers.js";
import { InstanceRulesSchema } from "../../gen/barista/egress/v1/egress_pb.js";
import { hostName } from "../../network/domains.js";
import { answerFor } from "./dns.js";
import { Guest } from "./guests.js";
import { readOpening } from "./opening.js";
import { serveRequests } from "./requests.js";

const RUNS = { seed: Number(process.env.SEED ?? 1), numRuns: Number(process.env.RUNS ?? 400) };
const HELLO = await new Promise<Buffer>((write) =>
  connectTls({ servername: "api.test", socket: new Duplex({ read() {}, write }) }),
);
const REQUEST = Buffer.from(
  "POST /a HTTP/1.1\r\nHost: API.test:80\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
);
const QUERY = dnsPacket.encode({ id: 7, questions: [{ name: "api.test", type: "A" }] });

/** The message with a few runs of bytes replaced, dropped or added. */
function bent(message: Buffer) {
  const edit = fc.tuple(fc.nat(message.length), fc.nat(4), fc.uint8Array({ maxLength: 4 }));
  return fc
    .array(edit, { maxLength: 4 })
    .map((edits) =>
      edits.reduce(
        (rest, [at, count, added]) =>
          Buffer.concat([rest.subarray(0, at), added, rest.subarray(at + count)]),
        message,
      ),
    );
}

async function openingOf(pieces: Buffer[]) {
  const guest = new PassThrough();
  const reading = readOpening(guest, new AbortController().signal);
  for (const piece of pieces) {
    guest.write(piece);
    await setImmediate();
  }
  await setImmediate();
  guest.end();
  const opening = await reading;
  return { ...opening, rest: guest.readableEnded ? undefined : await buffer(guest) };
}

const cut = (message: Buffer, cuts: number[]) =>
  [0, ...cuts.toSorted((a, b) => a - b)]
    .map((from, n, all) => message.subarray(from, all[n + 1]))
    .filter((it) => it.length > 0);

function newGuest() {
  const rules = create(InstanceRulesSchema, { network: { allowDomains: ["api.test"] } });
  return new Guest(rules, new LRUCache({ max: 1 }));
}

test.each([
  ["tls", HELLO],
  ["http", REQUEST],
])(
  "%s has the same name however it is cut after its first word, and loses no byte",
  (protocol, message) =>
    fc.assert(
      fc.asyncProperty(fc.array(fc.integer({ min: 5, max: message.length })), async (cuts) => {
        const expected = { protocol, name: "api.test", rest: message };
        expect(await openingOf(cut(message, cuts))).toEqual(expected);
      }),
      RUNS,
    ),
);

test("a ClientHello in many records has its name", async () => {
  const records = cut(HELLO.subarray(5), [3, 50, 150]).map((it) =>
    Buffer.concat([Buffer.of(22, 3, 1, it.length >> 8, it.length), it]),
  );
  expect(await openingOf(records)).toMatchObject({ name: "api.test" });
});

test("a bent opening gives a sound name or none", () =>
  fc.assert(
    fc.asyncProperty(fc.oneof(bent(HELLO), bent(REQUEST)), async (message) => {
      const { name, rest = message } = await openingOf([message]);
      expect([name, rest]).toEqual([hostName(name), message]);
    }),
    RUNS,
  ));

test.each([
  ["headers", "GET / HTTP/1.1\r\n", Buffer.from(`X: ${"a".repeat(4000)}\r\n`)],
  ["single bytes", "GET / HTTP/1.1\r\n", Buffer.from("a")],
  ["empty records", "\x16\x03\x01\x00\x00", Buffer.from("1603010000", "hex")],
])("endless %s are given up on", async (_, first, more) => {
  const guest = new PassThrough();
  let isOver = false;
  void readOpening(guest, new AbortController().signal).then(() => (isOver = true));
  guest.write(first, "latin1");
  for (let sent = 0; !isOver; sent += more.length) {
    expect(sent).toBeLessThan(3 * MAX_HEADER_BYTES);
    guest.write(more);
    await setImmediate();
  }
});

test("no bent query gets any name but an allowed one to a resolver", async () => {
  const asked = new Set<string>();
  const ask = async (question) =>
    asked.add(question.name) && dnsPacket.encode({ type: "response", questions: [question] });
  const needs = { lookups: { ask }, hasUpstreamProxy: false };
  await fc.assert(
    fc.asyncProperty(fc.oneof(bent(QUERY), fc.uint8Array().map(Buffer.from)), async (query) => {
      const answer = await answerFor(needs, newGuest(), query, "udp");
      if (answer) expect(answer.subarray(0, 2)).toEqual(query.subarray(0, 2));
    }),
    { ...RUNS, numRuns: 10 * RUNS.numRuns },
  );
  expect([...asked]).toEqual(["api.test"]);
});

test("no bent request reaches its host under another name, or stays counted", async () => {
  const hosts = new Set<string>();
  const site = createHttpServer((request, response) => {
    hosts.add(
      String(request.headersDistinct.host)
        .replace(/\.?(:\d+)?$/, "")
        .toLowerCase(),
    );
    response.end();
  });
  const guest = newGuest();
  const dial = (server) => connect((server.address() as AddressInfo).port, "127.0.0.1");
  const origin = {
    name: "api.test",
    connect: async () => dial(site),
    rewrite: (path, headers) => ({ path, headers, hide: String }),
    onFailure() {},
  };
  const proxy = createServer((socket) =>
    serveRequests(
      guest,
      socket.on("error", () => {}),
      origin,
      false,
    ),
  );
  for (const server of [site, proxy]) {
    await once(server.listen(0, "127.0.0.1"), "listening");
    onTestFinished(() => void server.close());
  }
  const smuggled = Buffer.from("GET / HTTP/1.1\r\nHost: other.test\r\n\r\n");
  await fc.assert(
    fc.asyncProperty(bent(Buffer.concat([REQUEST, smuggled])), async (message) => {
      const socket = dial(proxy).on("error", () => {});
      socket.write(message);
      // An unfinished request is waited for, so the client leaves.
      socket.setTimeout(20, () => socket.destroy()).once("data", () => socket.destroy());
      await new Promise((resolve) => socket.once("close", resolve));
    }),
    RUNS,
  );
  await expect.poll(() => guest.openRequests, { timeout: 30_000 }).toBe(0);
  expect([...hosts]).toEqual(["api.test"]);
});
