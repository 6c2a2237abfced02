import { createSocket } from "node:dgram";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { afterAll, expect, onTestFinished, test } from "vitest";
import { GUEST_PORT } from "../../src/core/guest-layout.js";
import { run } from "../../src/host/programs.js";
import { CHECKED } from "../../src/network/firewall.js";
import { INNER_GATEWAY } from "../../src/network/inner-addresses.js";
import { RELAY_PORT } from "../../src/network/ports.js";
import { cliFor } from "../cli/cli.js";
import { eventually, refusal } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { outsideHost } from "../support/outside-host.js";
import {
  dial,
  enterOwnNamespaces,
  host,
  hostListener,
  loopbackResolver,
  resolves,
} from "./support.js";

const [SUBNET, GATEWAY, ADDRESSES] = ["100.64.0.0/28", "100.64.0.1", 11];

enterOwnNamespaces();
const dir = mkdtempSync("/var/tmp/barista-walls-");
afterAll(() => rmSync(dir, { recursive: true }));

const node = await nodeForFile({ args: ["--subnet", SUBNET] });
const { barista } = cliFor(node.socket);
const image = await busyboxImage();
const internet = await outsideHost();
const lan = await outsideHost("10.77.0");
const linkLocal = await outsideHost("169.254.77");
afterAll(() => Promise.all([internet, lan, linkLocal].map(({ close }) => close())));

// A resume interrupts nc, which then gives up.
const server = ["sh", "-c", "while :; do nc -ll -p 80 -e echo sibling; done"];
const plain = await node.run(image, {
  process: { args: server, readyCmd: ["sh", "-c", "nc 127.0.0.1 80 -e true"] },
});
const wide = await node.run(image, { network: { allowNets: ["0.0.0.0/0", "10.0.0.0/8"] } });
const named = await node.run(image, {
  network: { allowNets: [SUBNET, ` ${lan.gateway} `, "169.254.77.0/24"] },
});
// No connection may time out while a test counts on it.
host("echo 600 | tee /proc/sys/net/netfilter/nf_conntrack_udp_timeout*");
const table = `barista_${(await node.api.getNodeInfo({})).nodeId}`;
const addressOf = async (id) => (await node.get(id)).network.address;
const fromEach = (address, port?) =>
  Promise.all([plain, wide, named].map((id) => dial(node, id, address, port)));

/** Puts a rule ahead of a wall, for a control that no policy can give. */
async function whileLifted(chain, action) {
  // Without the mark, the latch would drop the packet.
  const pass = chain === "check_source" ? "accept" : `meta mark set ${CHECKED} accept`;
  const added = host(`nft --echo --handle insert rule inet ${table} ${chain} ${pass}`);
  await action().finally(() =>
    host(`nft delete rule inet ${table} ${chain} handle ${/handle (\d+)/.exec(added)[1]}`),
  );
}

/** A command that sends a datagram to each of some ports. */
const sendUdp = ({ from, fromPort = 0, to, port, ports = 1, times = 1, text = "" }) => [
  process.execPath,
  "-e",
  `const socket = dgram.createSocket("udp${to.includes(":") ? 6 : 4}").bind(${fromPort}, "${from}", async () => {
    for (let n = 0; n < ${ports * times}; n++) await util.promisify(socket.send).call(socket, "${text}", ${port} + n % ${ports}, "${to}");
    socket.close();
  })`,
];

/** Sends on a sandbox's link from its namespace on the host, where any source can be chosen. */
async function sendOnLink(id, datagrams) {
  const { from, to } = datagrams;
  const pid = host(`cat /run/barista/*${id}/holder.pid`).trim();
  const beside = (command, input?) =>
    run("nsenter", [`--target=${pid}`, "--net", ...command], { input });
  const setUp = `address add ${from} dev lo ${from.includes(":") ? "nodad" : ""}
    route replace ${to} dev eth0
    neighbour replace ${to} lladdr 02:ba:00:00:00:01 dev eth0`;
  await beside(["ip", "-batch", "-"], setUp);
  await beside(sendUdp(datagrams));
  await beside(["ip", "address", "flush", "to", from]);
}

test("the internet is open, and a private or link-local host only to who was allowed it", async () => {
  expect(await fromEach(internet.address)).toEqual(Array(3).fill(internet.gateway));
  expect(await fromEach(lan.address)).toEqual(["refused", lan.gateway, "refused"]);
  expect(await fromEach(linkLocal.address)).toEqual(["refused", "refused", linkLocal.gateway]);
});

test("a sibling opens only to a range within the node's, and its agent to nobody", async () => {
  const sibling = await addressOf(plain);
  expect(await dial(node, wide, sibling)).toBe("refused");
  expect(await dial(node, named, sibling)).toBe("sibling");

  const knock = () => node.exec(named, ["nc", sibling, `${GUEST_PORT}`, "-e", "true"]);
  expect((await knock()).stderr).toContain("refused");
  await whileLifted("from_guests", async () => expect((await knock()).code).toBe(0));
  expect(host("nft list ruleset")).toContain(`{ tcp, udp } th dport ${GUEST_PORT} goto refuse`);
});

test("the host's listeners open only to an allowed port, or to their one address", async () => {
  const [loopback, everywhere, other] = await Promise.all(
    ["127.0.0.1", "0.0.0.0", "0.0.0.0"].map(hostListener),
  );
  const onLan = await hostListener(lan.gateway);
  const closed = Array(3).fill("refused");
  expect(await fromEach(GATEWAY, loopback)).toEqual(closed);
  expect(await fromEach(GATEWAY, everywhere)).toEqual(closed);
  expect(await fromEach(INNER_GATEWAY, everywhere)).toEqual(closed);
  expect(await fromEach(internet.gateway, everywhere)).toEqual(closed);
  expect(await fromEach(linkLocal.gateway, everywhere)).toEqual(closed);
  expect(await fromEach(lan.gateway, onLan)).toEqual(["refused", "refused", "host"]);

  const id = await node.run(image, { network: { allowHostPorts: [loopback, everywhere] } });
  onTestFinished(async () => void (await node.destroy(id)));
  expect(await node.sh(id, "grep host.barista.internal /etc/hosts")).toContain(INNER_GATEWAY);
  expect(await dial(node, id, "host.barista.internal", loopback)).toBe("host");
  expect(await dial(node, id, "host.barista.internal", other)).toBe("refused");
  // A guest that release 0.1.0 booted knows the host by this address.
  expect(await dial(node, id, GATEWAY, loopback)).toBe("host");
  expect(await dial(node, id, GATEWAY, everywhere)).toBe("host");
  expect(await dial(node, id, GATEWAY, other)).toBe("refused");
  expect(await dial(node, plain, GATEWAY, loopback)).toBe("refused");
});

test("a host that routes to the instances cannot connect to one", async () => {
  const nc = ["busybox", "nc", "-w", "1", await addressOf(plain), "80"];
  await expect(lan.inside(nc)).rejects.toThrow("timed out");
  await whileLifted("to_guests", async () =>
    expect(await lan.inside(nc.with(3, "30"))).toBe("sibling\n"),
  );
});

test("packets with a sibling's address, and IPv6, do not leave a link", async () => {
  const id = await node.run(image);
  onTestFinished(async () => void (await node.destroy(id)));
  const forged = await addressOf(wide);
  const listener = createSocket("udp6");
  await once(listener.bind(0), "listening");
  onTestFinished(() => void listener.close());
  const link = /dev (\S+)/.exec(host(`ip route show ${await addressOf(id)}`))[1];
  host(`ip address add fd77::1/64 dev ${link} nodad`);
  // The kernel's own check is on by default on some hosts only.
  host(`for name in all ${link}; do echo 0 >/proc/sys/net/ipv4/conf/$name/rp_filter; done`);

  const firstOverIpv6 = once(listener, "message");
  async function sendBoth(text) {
    await sendOnLink(id, { from: forged, to: lan.address, port: 7, text });
    // The wall around the host would stop this one as well.
    const overIpv6 = { from: "fd77::2", to: "fd77::1", port: listener.address().port, text };
    await whileLifted("from_guests", () => sendOnLink(id, overIpv6));
  }
  await sendBoth("walled");
  await whileLifted("check_source", () => sendBoth("lifted"));
  expect(await eventually(() => lan.heard[0])).toContain("lifted");
  expect(String((await firstOverIpv6)[0])).toBe("lifted");
});

test("none closes the internet and DNS, keeps what was allowed, and lasts", async () => {
  await loopbackResolver("127.0.0.1");
  const port = await hostListener("127.0.0.1");
  const flags = ["--network", "None", "--allow-net", lan.address, "--allow-host", `${port}`];
  writeFileSync(`${dir}/env`, "A=file\r\nB=file\r\n");
  const id = await barista("run", ...flags, "-e", "B=flag", "--env-file", `${dir}/env`, image);
  onTestFinished(async () => void (await node.destroy(id)));
  expect(await node.sh(id, "echo $A $B")).toBe("file flag");
  const reach = (id) =>
    Promise.all([
      resolves(node, id, id === plain ? undefined : 2),
      dial(node, id, internet.address),
      dial(node, id, lan.address),
      dial(node, id, GATEWAY, port),
    ]);
  const offline = [false, "refused", lan.gateway, "host"];
  expect(await reach(id)).toEqual(offline);

  await node.restart("SIGKILL");
  expect(await reach(id)).toEqual(offline);
  await Promise.all([node.pause(id), node.pause(plain)]);
  await node.restart();
  await Promise.all([node.resume(id), node.resume(plain)]);
  expect(await reach(id)).toEqual(offline);
  expect(await reach(plain)).toEqual([true, internet.gateway, "refused", "refused"]);
});

test("the host's port 53 does not lead an instance under none to the DNS relay", async () => {
  const id = await node.run(image, { network: { none: true, allowHostPorts: [53] } });
  onTestFinished(async () => void (await node.destroy(id)));
  expect(await dial(node, id, GATEWAY, 53)).toBe("refused");
  expect(await dial(node, id, INNER_GATEWAY, 53)).toBe("refused");
});

test("a flood of questions on one connection does not reach the DNS relay", async () => {
  const id = await node.run(image);
  onTestFinished(async () => void (await node.destroy(id)));
  host(`nft 'add table ip relay; add chain ip relay in { type filter hook input priority 10; }
    add rule ip relay in udp dport ${RELAY_PORT} counter'`);
  const from = await addressOf(id);
  const flow = { from, fromPort: 4000, to: GATEWAY, port: 53 };
  // Until it has been answered, the rate of new connections would hold it back.
  await sendOnLink(id, { ...flow, text: "a whole header" });
  await eventually(() => !host(`conntrack -L -p udp -s ${from} 2>/dev/null`).includes("UNREPLIED"));
  await sendOnLink(id, { ...flow, times: 12_000 });
  const arrived = Number(/packets (\d+)/.exec(host("nft list table ip relay"))[1]);
  expect(arrived).toBeGreaterThanOrEqual(4096);
  expect(arrived).toBeLessThan(12_000);
});

test("an instance gets only its share of the host's connection table, and frees it", async () => {
  const id = await node.run(image);
  onTestFinished(async () => void (await node.destroy(id)));
  const address = await addressOf(id);
  const tracked = () => host(`conntrack -L -s ${address} 2>/dev/null | wc -l`).trim();
  await sendOnLink(id, { from: address, to: internet.address, port: 10_000, ports: 3000 });
  expect(tracked()).toBe("2048");
  // A guest that is fast enough to meet the rate depends on the machine, so that rule is only read.
  expect(host("nft list ruleset")).toMatch(
    /ip saddr limit rate over 100\/second burst 4096 packets } drop/,
  );

  // This replaces the node's table, which must not start the count anew.
  await node.destroy(await node.create(image, { network: { allowHostPorts: [9] } }));
  expect(await dial(node, id, internet.address)).toBe("refused");
  expect(await dial(node, plain, internet.address)).toBe(internet.gateway);
  await node.pause(id);
  await eventually(() => tracked() === "0");
  await node.resume(id);
  expect(await dial(node, id, internet.address)).toBe(internet.gateway);
});

test("connections that end while a pause forgets them neither fail it nor leave others behind", async () => {
  const id = await node.run(image);
  onTestFinished(async () => void (await node.destroy(id)));
  const address = await addressOf(id);
  // These are both from and to the address, so each of the two sweeps ends some under the other.
  const entry = (_, n) =>
    `-I -s ${address} -d ${address} -p udp --sport ${n + 10} --dport 9 -t 600`;
  writeFileSync(`${dir}/entries`, Array.from({ length: 4000 }, entry).join("\n"));
  host(`conntrack --load-file ${dir}/entries 2>&1`);
  const tracked = () => host(`conntrack -L -p udp -s ${address} 2>/dev/null | wc -l`).trim();
  expect(tracked()).toBe("4000");
  await node.pause(id);
  await eventually(() => tracked() === "0");
});

test("an address's next owner inherits neither its policy nor its connections", async () => {
  const first = await node.run(image, { network: { none: true, allowNets: [lan.address] } });
  const address = await addressOf(first);
  for (let n = [plain, wide, named, first].length; n < ADDRESSES; n++)
    await node.stop(await node.run(image), 0);

  await sendOnLink(first, { from: address, fromPort: 4000, to: lan.address, port: 4001 });
  host(`nft 'add table ip watch; add chain ip watch out { type filter hook postrouting priority 0; }
    add rule ip watch out ip daddr ${address} udp dport 4000 counter'`);
  async function answersLetIn() {
    await lan.inside(sendUdp({ from: lan.address, fromPort: 4001, to: lan.gateway, port: 4000 }));
    return Number(/packets (\d+)/.exec(host("nft list table ip watch"))[1]);
  }
  expect(await answersLetIn()).toBe(1);

  await node.destroy(first);
  const next = await node.run(image);
  expect(await addressOf(next)).toBe(address);
  expect(await answersLetIn()).toBe(1);
  expect(await dial(node, next, lan.address)).toBe("refused");
  expect(await dial(node, next, internet.address)).toBe(internet.gateway);
});

test.each([
  [["10.1.2.3/8"], "Give 10.0.0.0/8 for the range"],
  [["fd00::/8"], "no IPv6"],
  [["10.0.0.0/33"], "not an IPv4 range"],
  [["010.0.0.0/8"], "not an IPv4 range"],
  [[""], "not an IPv4 range"],
  [["10.0.0.0/8 accept\nflush ruleset"], "not an IPv4 range"],
  [["127.0.0.1"], "--allow-host"],
  [Array.from({ length: 65 }, (_, n) => `10.0.0.${n}`), "at most 64"],
])("allow_nets refuses case %#", async (allowNets, cause) => {
  expect(await refusal(node.create(image, { network: { allowNets } }))).toMatchObject({
    reason: "INVALID_SPEC",
    message: expect.stringContaining(cause),
  });
});
