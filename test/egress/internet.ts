// A host that stands for the internet, with a name server and an authority of its own. Its sockets are in
// its own network namespace, and are served here, so that a test sees each request.
import { once } from "node:events";
import { createReadStream, existsSync } from "node:fs";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import { createServer as createTlsServer } from "node:https";
import type { Socket } from "node:net";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { createSecureContext } from "node:tls";
import dnsPacket from "dns-packet";
import { WebSocketServer } from "ws";
import { makeAuthority, openAuthority } from "../../src/egress/authority.js";
import { certificateIn } from "../../src/egress/trust.js";
import { outsideHost } from "../support/outside-host.js";

const LENDS_SOCKETS = `
  process.on("message", ({ type, port }) => {
    const socket = type === "udp"
      ? require("node:dgram").createSocket("udp4").bind(port)
      : require("node:net").createServer().listen(port, "0.0.0.0");
    socket.once("listening", () => process.send("", socket, () => socket.close()));
  });
  console.log("up");
  process.stdin.resume().on("end", process.exit);`;
const MIB = Buffer.alloc(1 << 20);

/** Port 7 echoes, and port 25 speaks first. Every name under `.test` leads here, unless `addresses` has it. */
export async function startInternet() {
  const host = await outsideHost("203.0.113", LENDS_SOCKETS);
  const dir = await mkdtemp("/var/tmp/barista-internet-");
  const pem = await makeAuthority("The tests' internet");
  const [issue, forge] = [await openAuthority(pem), await openAuthority(await makeAuthority("X"))];
  const internet = {
    address: host.address,
    /** Its files are served under every name. */
    dir,
    authority: certificateIn("", pem),
    /** A name without an address does not exist. */
    addresses: {} as Record<string, string | undefined>,
    lookups: [] as string[],
    datagrams: [] as string[],
    requests: [] as (Pick<IncomingMessage, "url" | "headers"> & { body: string })[],
    /** The open answers to `/events`. */
    streams: new Set<ServerResponse>(),
    nodeSettings: {
      args: ["--dns", host.address],
      env: { NODE_EXTRA_CA_CERTS: join(dir, "authority.pem") },
    },
    async close() {
      for (const socket of connections) socket.destroy();
      for (const socket of borrowed) socket.close();
      await host.close();
      await rm(dir, { recursive: true });
    },
  };
  await writeFile(join(dir, "authority.pem"), internet.authority);

  function answer(query: Buffer): Buffer {
    const { id, questions = [] } = dnsPacket.decode(query);
    const [{ name, type }] = questions;
    internet.lookups.push(name);
    const data = name in internet.addresses ? internet.addresses[name] : host.address;
    const exists = data && name.endsWith(".test");
    const answers = exists && type === "A" ? [{ type, name, ttl: 0, data }] : [];
    const flags = dnsPacket.RECURSION_AVAILABLE | (exists ? 0 : 3);
    return dnsPacket.encode({ type: "response", id, flags, questions, answers });
  }

  async function serve(request: IncomingMessage, response: ServerResponse) {
    const { url = "", headers } = request;
    internet.requests.push({ url, headers, body: await text(request) });
    const [path, query] = url.split("?");
    if (path === "/") return response.end(`${headers.host}\n`);
    if (path === "/redirect") return response.writeHead(307, { location: query }).end();
    if (path === "/quote") return response.writeHead(200, { "x-quote": headers[query] }).end();
    if (path === "/events") {
      internet.streams.add(response.once("close", () => internet.streams.delete(response)));
      return response.writeHead(200, { "content-type": "text/event-stream" }).flushHeaders();
    }
    if (path === "/mib") {
      for (let left = Number(query); left > 0; left--)
        if (!response.write(MIB)) await once(response, "drain");
      return response.end();
    }
    // git sends its login only to a server that asks for one.
    if (path.startsWith("/private") && !headers.authorization)
      return response.writeHead(401, { "www-authenticate": 'Basic realm="test"' }).end();
    const file = join(dir, path.replace(/\/$/, "/index.html"));
    if (!existsSync(file)) return response.writeHead(404).end();
    if (file.endsWith(".html")) response.setHeader("content-type", "text/html");
    createReadStream(file).pipe(response);
  }

  const onRequest = (request, response) => void serve(request, response).catch(() => {});
  const SNICallback = async (name: string, done) =>
    done(null, createSecureContext(await (name.startsWith("forged.") ? forge : issue)(name)));
  const [plain, secure] = [createServer(onRequest), createTlsServer({ SNICallback }, onRequest)];
  new WebSocketServer({ server: secure }).on("connection", (socket, { url, headers }) => {
    internet.requests.push({ url, headers, body: "" });
    socket.send("hello");
  });

  const borrowed = [];
  const connections = new Set<Socket>();
  async function borrow(type: "tcp" | "udp", port: number) {
    host.child.send({ type, port });
    const [, socket] = await once(host.child, "message");
    borrowed.push(socket);
    return socket;
  }
  const onTcp = async (port: number, handle: (socket: Socket) => unknown) =>
    (await borrow("tcp", port)).on("connection", (socket: Socket) => {
      connections.add(socket.once("close", () => connections.delete(socket)));
      handle(socket.on("error", () => {}).setNoDelay());
    });
  await onTcp(80, (socket) => plain.emit("connection", socket));
  await onTcp(443, (socket) => secure.emit("connection", socket));
  await onTcp(7, (socket) => socket.pipe(socket));
  await onTcp(25, (socket) => socket.write("220 hello\n"));
  await onTcp(53, (socket) =>
    socket.on("data", (framed) => {
      const reply = answer(framed.subarray(2));
      socket.write(Buffer.concat([Buffer.of(reply.length >> 8, reply.length), reply]));
    }),
  );
  const names = await borrow("udp", 53);
  names.on("message", (query, { port, address }) => names.send(answer(query), port, address));
  const quic = await borrow("udp", 443);
  quic.on("message", (datagram) => internet.datagrams.push(String(datagram).trim()));
  return internet;
}

export type Internet = Awaited<ReturnType<typeof startInternet>>;
