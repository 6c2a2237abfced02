import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { Agent } from "node:http";
import { buffer, text } from "node:stream/consumers";
import { describe, expect, test } from "vitest";
import { findRunsc } from "../../src/runtimes/runsc/binary.js";
import { needsGuards } from "../../src/runtimes/runsc/legacy/guards.js";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { echoOf, runWeb, siteAt } from "./web.js";

const node = await nodeForFile({ gateway: true });
const { id, ...sites } = await runWeb(node, { name: "shop", ports: [{ port: 0 }] });

const isOldGvisor = needsGuards((await findRunsc()).release);

const rawAnswer = (status: string, ...lines: string[]) =>
  `/raw?${Buffer.from([`HTTP/1.1 ${status}`, ...lines].join("\r\n")).toString("hex")}`;

describe.each([
  ["on every address", sites.web],
  ["on the loopback alone", sites.inner],
])("a server that listens %s", (_, site) => {
  test("gets the request as it was sent, with where it came from", async () => {
    const headers = { authorization: "Bearer its-own", connection: "x-hop", "x-hop": "1" };
    const seen = await site.json("/seen?a=%2F..%20&a=+", { method: "DELETE", headers });
    expect(seen).toMatchObject({ method: "DELETE", url: "/seen?a=%2F..%20&a=+" });
    expect(seen.headers).toMatchObject({
      host: expect.stringContaining(id),
      authorization: "Bearer its-own",
      "x-forwarded-for": "127.0.0.1",
      "x-forwarded-proto": "http",
    });
    expect(seen.headers).not.toHaveProperty("x-hop");
  });

  test("has its status and headers passed back", async () => {
    const answer = await site.open("/teapot");
    expect(answer).toMatchObject({ statusCode: 418, statusMessage: "Short and stout" });
    expect(answer.headers["set-cookie"]).toEqual(["a=1", "b=2"]);
    expect(await text(answer)).toBe("tea");
  });

  test("streams both ways at once", async () => {
    const { outgoing, answered } = site.begin("/echo", { method: "PUT" });
    outgoing.write("first");
    const answer = await answered;
    await once(answer, "readable");
    expect(String(answer.read())).toBe("first");
    outgoing.end("second");
    expect(await text(answer)).toBe("second");
  });

  test("gets and sends large bodies whole", async () => {
    const body = randomBytes(16 << 20);
    const answer = await site.open("/echo-whole", { method: "PUT", body });
    expect((await buffer(answer)).equals(body)).toBe(true);
  });

  test("sends events as they happen, and learns when the client has gone", async () => {
    const stream = await site.open("/events");
    await site.json("/say?tick");
    expect(String((await once(stream, "data"))[0])).toBe("tick");
    stream.destroy();
    await eventually(async () => (await site.json("/who")).held === 0);
  });

  test("speaks WebSocket, down to the closing code", async () => {
    const socket = await site.socket();
    const large = randomBytes(4 << 20);
    expect(String(await echoOf(socket, "héllo"))).toBe("héllo");
    expect((await echoOf(socket, large)).equals(large)).toBe(true);
    socket.close(4321);
    expect((await once(socket, "close"))[0]).toBe(4321);
    await expect(site.socket("/elsewhere")).rejects.toThrow("400");
  });

  test("keeps a WebSocket through a checkpoint, which the old gVisor closes instead", async () => {
    const socket = await site.socket();
    const closed = once(socket, "close");
    await echoOf(socket, "before");
    await node.checkpoint(id);
    const outcome = await Promise.race([echoOf(socket, "after"), closed.then(() => "closed")]);
    expect(String(outcome)).toBe(isOldGvisor ? "closed" : "after");
    socket.terminate();
    expect(await site.fetch("/who", { method: "POST" })).toMatchObject({ status: 200 });
  });

  test("cannot have a broken answer taken for a whole one", async () => {
    await expect(site.fetch("/break-off")).rejects.toThrow("aborted");
    expect(await site.fetch("/hang-up", { method: "POST" })).toMatchObject({
      status: 502,
      headers: { "barista-gateway": "refused" },
      body: expect.stringContaining("of instance shop gave no answer"),
    });
  });

  test("may close a connection that it had promised to keep", async () => {
    const closing = rawAnswer("200 OK", "Content-Length: 2", "", "ok");
    for (const method of ["GET", "GET", "POST"]) {
      expect(await site.fetch(closing, { method })).toMatchObject({ status: 200, body: "ok" });
      await node.sh(id, "until [ -e /tmp/closed ]; do sleep 0.05; done; sleep 0.2");
    }
  });

  test("may answer an upload early, and the client gets to send the rest", async () => {
    const agent = new Agent({ keepAlive: true });
    const { outgoing, answered } = site.begin("/too-large", { agent, method: "PUT" });
    outgoing.write("first");
    expect((await answered).statusCode).toBe(413);
    await once(outgoing.end(Buffer.alloc(32 << 20)), "finish");
    agent.destroy();
  });

  test("serves many requests on one connection", async () => {
    const agent = new Agent({ keepAlive: true, maxSockets: 1 });
    const bodies = Array.from({ length: 50 }, (_, n) => `body ${n}`);
    const echoes = bodies.map((body) => site.fetch("/echo", { agent, method: "POST", body }));
    expect((await Promise.all(echoes)).map(({ body }) => body)).toEqual(bodies);
    agent.destroy();
  });
});

test("an offer of HTTP/2 is declined, and the request is served", async () => {
  const headers = { connection: "Upgrade, HTTP2-Settings", upgrade: "h2c", "http2-settings": "" };
  const answer = await sites.web.fetch("/echo", { method: "POST", headers, body: "plain" });
  expect(answer).toMatchObject({ status: 200, body: "plain" });
});

test("headers beyond ASCII keep their bytes, both ways", async () => {
  const value = 'attachment; filename="résumé 日本.pdf"';
  const bytes = Buffer.from(value).toString("latin1");
  const path = rawAnswer(
    "200 OK",
    "Content-Length: 2",
    `Content-Disposition: ${value}`,
    "Connection: close",
    "",
    "ok",
  );
  expect((await sites.web.fetch(path)).headers["content-disposition"]).toBe(bytes);
  const options = { method: "POST", headers: { "x-name": bytes }, body: Buffer.from("x") };
  expect((await sites.web.json("/seen", options)).headers["x-name"]).toBe(bytes);
});

test.each([["101 Switching Protocols"], ["000 Nothing"], ["two hundred"]])(
  "the status %s is a 502",
  async (status) => {
    expect((await sites.web.fetch(rawAnswer(status, "", ""))).status).toBe(502);
  },
);

test("pipelined requests are answered in turn, and an upgrade among them ends the connection", async () => {
  const both = sites.web.pipelined(["GET /seen?first"], ["GET /seen?second", "Connection: close"]);
  expect(await text(both)).toMatch(/seen\?first.*seen\?second/s);
  const upgrade = ["GET /socket", "Connection: Upgrade", "Upgrade: websocket"];
  await new Promise((closed) =>
    sites.web.pipelined(["GET /hold"], upgrade).on("close", closed).resume(),
  );
  await eventually(async () => (await sites.web.json("/who")).held === 0);
});

test("a connection may have 128 requests waiting, and is closed at one more", async () => {
  const many = (count) => Array(count).fill(["GET /seen"]);
  const client = sites.web.pipelined(...many(128), ["GET /seen", "Connection: close"]);
  expect((await text(client)).match(/200 OK/g)).toHaveLength(129);
  await new Promise((closed) =>
    sites.web
      .pipelined(["GET /hold"], ...many(129))
      .on("close", closed)
      .resume(),
  );
  await eventually(async () => (await sites.web.json("/who")).held === 0);
});

test("the host may give the name or the id, in any case", async () => {
  const { url } = await node.api.getEndpoint({ instanceId: id, port: 8000 });
  expect(url).toBe(`http://8000-shop.localhost:${node.gateway.split(":")[1]}`);
  const expected = await sites.web.json("/who");
  for (const host of [new URL(url).host, "8000-SHOP.LocalHost.", `8000-${id}.localhost:1`]) {
    expect(await siteAt(node.gateway, host).json("/who")).toEqual(expected);
  }
});

test.each([
  ["an unknown instance", "8000-nobody.localhost", 404, /nobody/],
  ["the guest agent's port", "7071-shop.localhost", 404, /Port 7071 cannot be published/],
  ["a port that cannot be", "70000-shop.localhost", 404, /cannot be published/],
  ["another domain", "8000-shop.example.com", 404, /PORT-INSTANCE\.localhost/],
  ["a port where nothing listens", "9-shop.localhost", 502, /nothing listens there/],
])("%s gets an answer that says so", async (_, host, status, message) => {
  expect(await siteAt(node.gateway, host).fetch("/")).toMatchObject({
    status,
    body: expect.stringMatching(message),
  });
});
