import { createSocket } from "node:dgram";
import { once } from "node:events";
import { createServer } from "node:net";
import { afterAll, expect, onTestFinished, test } from "vitest";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { outsideHost } from "../support/outside-host.js";

const RESOLVER = "127.0.53.53";
const node = await nodeForFile({ args: ["--dns", RESOLVER] });
const image = await busyboxImage();
const outside = await outsideHost();
afterAll(outside.close);

async function hostListener() {
  const server = createServer((socket) => socket.on("error", () => {}).end("from the host\n"));
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => void server.close());
  return server.address().port;
}

test("an instance reaches the outside under the host's address, also after a resume", async () => {
  const id = await node.run(image);
  const whoAmI = `sleep 1 | nc ${outside.address} 80`;
  expect(await node.sh(id, whoAmI)).toBe(outside.gateway);
  await node.pause(id);
  await node.resume(id);
  expect(await node.sh(id, whoAmI)).toBe(outside.gateway);
});

test("names are looked up through a resolver that serves only the host's loopback", async () => {
  const resolver = createSocket("udp4").on("message", (question, { address, port }) => {
    if (!address.startsWith("127.")) return;
    // The question comes back as a reply with one answer: its own name, type A, 192.0.2.77.
    const answer = Buffer.from("c00c000100010000003c0004c000024d", "hex");
    const reply = Buffer.concat([question, answer]);
    reply.set([0x81, 0x80, 0, 1, 0, 1], 2);
    resolver.send(reply, port, address);
  });
  await once(resolver.bind(53, RESOLVER), "listening");
  onTestFinished(() => void resolver.close());

  const id = await node.run(image);
  expect(await node.sh(id, "nslookup -type=a anything.test")).toContain("192.0.2.77");
});

test("an allowed host port is open to that instance alone, and no other port is", async () => {
  const [allowed, other] = [await hostListener(), await hostListener()];
  const id = await node.run(image, { network: { allowHostPorts: [allowed] } });
  const sibling = await node.run(image);
  // A static busybox cannot read /etc/hosts by itself.
  const dial = (port) => [
    "sh",
    "-c",
    `sleep 1 | nc $(awk '/host.barista.internal/ { print $1 }' /etc/hosts) ${port}`,
  ];

  expect((await node.exec(id, dial(allowed))).stdout).toBe("from the host\n");
  expect((await node.exec(id, dial(other))).stderr).toContain("refused");
  expect((await node.exec(sibling, dial(allowed))).stderr).toContain("refused");
});
