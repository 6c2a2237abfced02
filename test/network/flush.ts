import { once } from "node:events";
import { createServer } from "node:net";
import { expect, onTestFinished } from "vitest";
import { run } from "../../src/host/programs.js";
import { renderInnerAddresses } from "../../src/network/inner-addresses.js";
import { Subnet } from "../../src/network/subnet.js";
import { eventually } from "../support/driver.js";
import type { TestNode } from "../support/node.js";
import type { outsideHost } from "../support/outside-host.js";
import { helperPids, host } from "./support.js";

type Outside = Awaited<ReturnType<typeof outsideHost>>;

/**
 * Flushes the firewall under a stopped node, while a guest knocks at the host, at a sibling and at
 * hosts that are closed to it. Nothing may arrive until the latch is taken away too, which shows
 * that an arrival would be noticed. The node is then started again.
 */
export async function expectClosedAfterFlush(
  node: TestNode,
  { id, sibling, closed }: { id: string; sibling: string; closed: Outside[] },
) {
  let callsToHost = 0;
  const server = createServer((socket) => socket.destroy() && callsToHost++);
  await once(server.listen(0, "0.0.0.0"), "listening");
  onTestFinished(() => void server.close());
  const addressOf = async (id) => (await node.get(id)).network.address;
  const [own, siblings] = [await addressOf(id), await addressOf(sibling)];
  const gateway = /src (\S+)/.exec(host(`ip route show ${own}`))[1];
  const linkOf = (address: string) => /dev (\S+)/.exec(host(`ip route show ${address}`))[1];
  const packets = (address: string, way: "rx" | "tx"): number =>
    JSON.parse(host(`ip -json -stats link show ${linkOf(address)}`))[0].stats64[way].packets;
  const receivedBy = async ({ inside }: Outside) =>
    Number(/^Ip: \d+ \d+ (\d+)/m.exec(await inside(["cat", "/proc/net/snmp"]))[1]);
  const arrivals = async () => [
    callsToHost,
    packets(siblings, "tx"),
    ...(await Promise.all(closed.map(receivedBy))),
  ];

  const targets = [gateway, siblings, ...closed.map(({ address }) => address)];
  const knocks = targets.map((target) => `nc -w 1 ${target} ${server.address().port} -e true &`);
  const loop = `until [ -e /tmp/enough ]; do ${knocks.join(" ")} sleep 0.3; wait; done`;
  await node.sh(id, `setsid sh -c '${loop}' >/dev/null 2>&1 </dev/null &`);
  const twoRounds = () => {
    const enough = packets(own, "rx") + 2 * targets.length;
    return eventually(() => packets(own, "rx") > enough);
  };
  await node.kill("SIGKILL");
  try {
    await twoRounds();
    const before = await arrivals();
    host("nft flush ruleset");
    await twoRounds();
    expect(await arrivals()).toEqual(before);

    for (const pid of helperPids()) process.kill(pid, "SIGKILL");
    // The inner addresses go with the latch, and no connection is made without them.
    const subnet = new Subnet(/unreachable (\S+)/.exec(host(`ip route show match ${own}`))[1]);
    const chains = renderInnerAddresses(linkOf(own).slice(0, -4), subnet);
    await run("nft", ["-f", "-"], { input: `table inet control {${chains}\n}` });
    await eventually(async () => (await arrivals()).every((count, at) => count > before[at]));
  } finally {
    host("nft flush ruleset");
    await node.launch();
  }
  await node.sh(id, "touch /tmp/enough");
}
