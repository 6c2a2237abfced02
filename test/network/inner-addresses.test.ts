// The rules that translate the inner addresses. A network namespace stands in for each guest.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { open } from "node:fs/promises";
import { createServer } from "node:net";
import { create } from "@bufbuild/protobuf";
import { afterAll, expect, onTestFinished, test } from "vitest";
import { NetworkPolicySchema } from "../../src/gen/barista/node/v1alpha1/network_pb.js";
import { run } from "../../src/host/programs.js";
import { INNER_ADDRESS, INNER_GATEWAY } from "../../src/network/inner-addresses.js";
import { Network } from "../../src/network/network.js";
import { Subnet } from "../../src/network/subnet.js";
import { eventually } from "../support/driver.js";
import { outsideHost } from "../support/outside-host.js";
import { enterOwnNamespaces, host } from "./support.js";

enterOwnNamespaces();
const internet = await outsideHost();
const network = new Network("TEST", new Subnet("100.64.0.0/16"), () => true);
await network.up([], () => {});
await network.allow(() => []);
// Only the main thread is in the new namespace, and the network writes such settings on another.
host("echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv4/conf/default/route_localnet");
afterAll(() => Promise.all([network.down(), internet.close()]));

/** Between them, these have each bit both set and clear. */
const ADDRESSES = ["100.64.170.85", "100.64.85.170"];
const SERVER = `net.createServer((it) => it.end(it.remoteAddress)).listen(80, "${INNER_ADDRESS}", console.log)`;

async function guestAt(address: string) {
  const link = { address, guestAddress: INNER_ADDRESS };
  const guest = spawn("unshare", ["--net", "cat"]);
  guest.stdin.write("\n");
  await once(guest.stdout, "data");
  const enter = [`--target=${guest.pid}`, "--net"];
  await network.guard(link);
  const namespace = await open(`/proc/${guest.pid}/ns/net`);
  await network.connectNamespace(link, namespace.fd).finally(() => namespace.close());
  onTestFinished(async () => {
    guest.kill();
    await network.removeLink(network.linkName(address));
  });
  return { enter, inside: (...command: string[]) => run("nsenter", [...enter, ...command]) };
}

test("guests with one inner address are told apart, and a launch changes no rule", async () => {
  const rules = () => host("nft --handle --terse list ruleset");
  const before = rules();
  const guests = await Promise.all(ADDRESSES.map(guestAt));
  expect(rules()).toBe(before);

  for (const [n, { inside }] of guests.entries()) {
    await inside("busybox", "nc", internet.address, "80", "-e", "true");
    const tracked = host(`conntrack -L -s ${ADDRESSES[n]} 2>/dev/null`);
    expect(tracked).toContain(`dst=${internet.address}`);
  }
});

test("the host reaches a guest at its outer address, and comes from the inner gateway", async () => {
  const { enter } = await guestAt(ADDRESSES[0]);
  const server = spawn("nsenter", [...enter, process.execPath, "-e", SERVER]);
  onTestFinished(() => void server.kill());
  await once(server.stdout, "data");
  expect(await run("busybox", ["nc", "-w", "9", ADDRESSES[0], "80"])).toBe(INNER_GATEWAY);
});

test("the inner gateway leads to no port of the host that was not allowed", async () => {
  const { inside } = await guestAt(ADDRESSES[0]);
  const server = createServer((socket) => socket.destroy());
  await once(server.listen(0, "0.0.0.0"), "listening");
  onTestFinished(() => void server.close());
  const dial = () =>
    inside("busybox", "nc", "-w", "9", INNER_GATEWAY, `${server.address().port}`, "-e", "true");
  const allow = (allowNets: string[], allowHostPorts: number[]) =>
    network.allow(() => [
      { address: ADDRESSES[0], policy: create(NetworkPolicySchema, { allowNets, allowHostPorts }) },
    ]);

  // A host has this address itself if it reaches IPv4 through IPv6.
  host(`ip address add ${INNER_GATEWAY} dev lo`);
  onTestFinished(() => void host(`ip address delete ${INNER_GATEWAY}/32 dev lo`));
  await allow([INNER_GATEWAY], []);
  await expect(dial()).rejects.toThrow("refused");
  await allow([], [server.address().port]);
  await dial();
});

test("a datagram that leaves a guest in fragments arrives whole", async () => {
  const { inside } = await guestAt(ADDRESSES[0]);
  const send = `dgram.createSocket("udp4").send("x".repeat(4000), 7, "${internet.address}", () => process.exit())`;
  await inside(process.execPath, "-e", send);
  await eventually(() => internet.heard.some((line) => line.endsWith(` ${"x".repeat(4000)}`)));
});

/** A command that sends one datagram, and prints the error that comes back. */
const errorFor = (from: number, to: string, port: number, bytes = 1) => [
  process.execPath,
  "-e",
  `const socket = dgram.createSocket("udp4").bind(${from});
   socket.on("error", ({ code }) => { console.log(code); process.exit(); });
   socket.connect(${port}, "${to}", () => socket.send(Buffer.alloc(${bytes})));
   setTimeout(process.exit, 20000);`,
];

test.each(ADDRESSES)("ICMP errors find their sockets in both directions at %s", async (address) => {
  const { inside } = await guestAt(address);
  expect(await inside(...errorFor(4000, internet.address, 4001))).toBe("ECONNREFUSED\n");
  expect(await internet.inside(errorFor(4001, internet.gateway, 4000))).toBe("ECONNREFUSED\n");

  host(`ip link set ${/dev (\S+)/.exec(host(`ip route get ${internet.address}`))[1]} mtu 1300`);
  expect(await inside(...errorFor(0, internet.address, 7, 1400))).toBe("EMSGSIZE\n");
  expect(await inside("ip", "route", "get", internet.address)).toContain("mtu 1300");

  // The guest's kernel counts only an error whose checksum is right.
  await inside("busybox", "traceroute", "-n", "-m", "1", "-q", "1", internet.address);
  const [names, counts] = (await inside("grep", "^Icmp:", "/proc/net/snmp")).split("\n");
  expect(counts.split(" ")[names.split(" ").indexOf("InTimeExcds")]).toBe("1");
});
