import { afterAll, expect, onTestFinished, test } from "vitest";
import { INNER_ADDRESS } from "../../src/network/inner-addresses.js";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { outsideHost } from "../support/outside-host.js";
import { releases } from "../upgrade/releases.js";
import { expectClosedAfterFlush } from "./flush.js";
import { dial, enterOwnNamespaces, host, loopbackResolver, resolves } from "./support.js";

enterOwnNamespaces();
const node = await nodeForFile({ cli: `${releases()[0].dir}/dist/cli/main.js` });
const image = await busyboxImage();
const [internet, lan] = [await outsideHost(), await outsideHost("10.77.0")];
afterAll(() => Promise.all([internet.close(), lan.close()]));

const older = await node.run(image);
node.settings = {};
await node.restart();
const offline = await node.run(image, { network: { none: true } });

test("after a flush, a guest without the internet reaches nothing", () =>
  expectClosedAfterFlush(node, { id: offline, sibling: older, closed: [internet, lan] }));

test("after a flush, a guest that the first release started reaches nothing private", () =>
  expectClosedAfterFlush(node, { id: older, sibling: offline, closed: [lan] }));

test("a node that is up runs commands after a flush, and puts its rules back", async () => {
  await loopbackResolver("127.0.0.1");
  host("nft flush ruleset");
  const answers = [older, offline].map((id) => node.sh(id, "echo here"));
  expect(await Promise.all(answers)).toEqual(["here", "here"]);
  await eventually(async () => (await dial(node, older, internet.address)) === internet.gateway);
  expect(await resolves(node, older)).toBe(true);
  expect(await dial(node, older, lan.address)).toBe("refused");
  expect(await dial(node, offline, internet.address)).toBe("refused");
});

test("the host reaches a guest after a flush, also while the node is down", async () => {
  await node.sh(offline, "setsid nc -ll -p 80 -e echo here >/dev/null 2>&1 </dev/null &");
  const { address } = (await node.get(offline)).network;
  await node.kill("SIGKILL");
  onTestFinished(async () => void (await node.launch()));
  host("nft flush ruleset");
  await eventually(() => host(`busybox nc -w 2 ${address} 80 || true`) === "here\n");
});

test("memory that the first release booted keeps its addresses, in a fork too, until a cold boot", async () => {
  await loopbackResolver("127.0.0.1");
  const { address } = (await node.get(older)).network;
  await node.pause(older, { requireMemory: true });
  await node.resume(older, { requireMemory: true });
  const { instanceId: fork } = await node.fork(await node.snapshot(older), { requireMemory: true });
  const seenBy = async (id) => [
    /inet (\S+)\//.exec(await node.sh(id, "ip address show eth0"))[1],
    await resolves(node, id),
    await dial(node, id, internet.address),
  ];
  for (const id of [older, fork])
    expect(await seenBy(id)).toEqual([address, true, internet.gateway]);
  await node.stop(fork);
  await node.start(fork);
  expect(await seenBy(fork)).toEqual([INNER_ADDRESS, true, internet.gateway]);
});
