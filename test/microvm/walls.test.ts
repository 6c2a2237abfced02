import { afterAll, expect, test } from "vitest";
import { INNER_ADDRESS } from "../../src/network/inner-addresses.js";
import { expectClosedAfterFlush } from "../network/flush.js";
import { ALL_FAILED, endsOf, silentServer, startReaders } from "../network/readers.js";
import {
  dial,
  enterOwnNamespaces,
  hostListener,
  loopbackResolver,
  resolves,
} from "../network/support.js";
import { eventually } from "../support/driver.js";
import { IS_FULL } from "../support/extent.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { outsideHost } from "../support/outside-host.js";

const GATEWAY = "100.64.0.1";

enterOwnNamespaces();
const args = ["--subnet", "100.64.0.0/28"];
const node = await nodeForFile({ runtimes: ["microvm", "runsc"], args });
const image = await busyboxImage();
const [internet, lan] = [await outsideHost(), await outsideHost("10.77.0")];
afterAll(() => Promise.all([internet.close(), lan.close()]));

test("a microVM has the same walls as a sandbox, before a pause and after it", async () => {
  await loopbackResolver("127.0.0.1");
  const [allowed, other] = [await hostListener("127.0.0.1"), await hostListener("0.0.0.0")];
  const { port: silent } = await silentServer();
  const id = await node.run(image, { network: { allowHostPorts: [allowed, silent] } });
  const process = { args: ["nc", "-ll", "-p", "80", "-e", "echo", "sibling"] };
  const sibling = await node.run(image, { runtime: "runsc", process });
  const siblingAddress = (await node.get(sibling)).network.address;
  await eventually(async () => (await dial(node, sibling, "127.0.0.1")) === "sibling");
  const reach = () =>
    Promise.all([
      resolves(node, id),
      dial(node, id, internet.address),
      dial(node, id, GATEWAY, allowed),
      dial(node, id, GATEWAY, other),
      dial(node, id, lan.address),
      dial(node, id, siblingAddress),
    ]);
  const walled = [true, internet.gateway, "host", "refused", "refused", "refused"];
  expect(await reach()).toEqual(walled);
  await startReaders(node, id, internet.address, silent);
  await node.pause(id);
  await node.resume(id, { requireMemory: true });
  expect(await endsOf(node, id)).toEqual(ALL_FAILED);
  expect(await reach()).toEqual(walled);

  // The guest's root owns its kernel, and so can give itself any address.
  const pingFrom = async (source: string) =>
    (await node.exec(id, ["ping", "-c1", "-W2", "-I", source, internet.address])).code;
  // Only pings count: the host may also have told it that a paused guest was unreachable.
  const heard = async () =>
    /^Icmp:(?: \d+){8} (\d+)/m.exec(await internet.inside(["cat", "/proc/net/snmp"]))[1];
  await node.sh(id, `ip address add ${siblingAddress}/32 dev eth0`);
  await pingFrom(siblingAddress);
  await pingFrom(INNER_ADDRESS);
  expect(await heard()).toBe("1");
  await node.sh(id, `ip address del ${siblingAddress}/32 dev eth0`);

  await expectClosedAfterFlush(node, { id, sibling, closed: [lan] });
  expect(await reach()).toEqual(walled);
});

// The rules are the same as a sandbox's, and this costs a boot.
if (IS_FULL) {
  test("none closes the internet to a microVM", async () => {
    const id = await node.run(image, { network: { none: true, allowNets: [lan.address] } });
    expect(await dial(node, id, internet.address)).toBe("refused");
    expect(await dial(node, id, lan.address)).toBe(lan.gateway);
  });
}
