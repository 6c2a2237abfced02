import { afterAll, expect, test } from "vitest";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { nodeImage } from "../support/images.js";
import { outsideHost } from "../support/outside-host.js";
import { ask } from "../support/workload.js";
import {
  dial,
  enterOwnNamespaces,
  host,
  hostListener,
  loopbackResolver,
  resolves,
} from "./support.js";

const GATEWAY = "host.barista.internal";

enterOwnNamespaces();
const node = await nodeForFile({ args: ["--subnet", "100.64.0.0/28"] });
const [internet, lan] = [await outsideHost(), await outsideHost("10.77.0")];
afterAll(() => Promise.all([internet.close(), lan.close()]));

/** It listens on its own address alone, and answers with what it was last told. */
const SERVER = `
  const { address } = os.networkInterfaces().eth0[0];
  let word = "parent";
  http.createServer((request, response) => {
    word = request.url.slice(1) || word;
    response.end(JSON.stringify(word));
  }).listen(8000, address, () => fs.writeFileSync("/tmp/ready", ""));`;
const process = { startCmd: ["node", "-e", SERVER], readyCmd: ["test", "-e", "/tmp/ready"] };
const parent = await node.run(await nodeImage(), { process });
const snapshotId = await node.snapshot(parent);
const addressOf = async (id) => (await node.get(id)).network.address;

test("a fork is reached at its own address, also on a socket that is bound to its parent's", async () => {
  const { instanceId } = await node.fork(snapshotId);
  const [parents, own] = [await addressOf(parent), await addressOf(instanceId)];
  await ask(own, "fork");
  const words = () => Promise.all([ask(parents, ""), ask(own, "")]);
  expect(await words()).toEqual(["parent", "fork"]);

  await node.restart("SIGKILL");
  expect(await words()).toEqual(["parent", "fork"]);
  host("nft flush ruleset");
  await eventually(() => host("nft list ruleset").includes("chain check_source"));
  expect(await words()).toEqual(["parent", "fork"]);
});

test("a fork has walls and openings of its own", async () => {
  await loopbackResolver("127.0.0.1");
  const port = await hostListener("127.0.0.1");
  const network = { allowHostPorts: [port], allowNets: [lan.address] };
  const { instanceId: fork } = await node.fork(snapshotId, { network });
  const { instanceId: offline } = await node.fork(snapshotId, { network: { none: true } });
  const reach = (id) =>
    Promise.all([
      dial(node, id, internet.address),
      dial(node, id, GATEWAY, port),
      dial(node, id, lan.address),
    ]);
  expect(await reach(fork)).toEqual([internet.gateway, "host", lan.gateway]);
  expect(await reach(parent)).toEqual([internet.gateway, "refused", "refused"]);
  expect(await reach(offline)).toEqual(["refused", "refused", "refused"]);
  expect(await resolves(node, fork)).toBe(true);
  expect(await dial(node, fork, await addressOf(offline), 8000)).toBe("refused");
});

test("a fork of an offline instance reaches the internet only if its request opens that", async () => {
  const port = await hostListener("127.0.0.1");
  const { instanceId: sourceInstanceId } = await node.fork(snapshotId, { network: { none: true } });
  const reach = async (rest) => {
    const network = { allowHostPorts: [port] };
    const { instanceId } = await node.fork("", { sourceInstanceId, network, ...rest });
    const answers = [
      dial(node, instanceId, internet.address),
      dial(node, instanceId, GATEWAY, port),
    ];
    return Promise.all(answers).finally(() => node.destroy(instanceId));
  };
  expect(await reach({})).toEqual(["refused", "host"]);
  expect(await reach({ networkMask: { paths: ["none"] } })).toEqual([internet.gateway, "host"]);
  await expect(reach({ networkMask: { paths: ["non"] } })).rejects.toThrow(/"non".*none/);
});

test("an ICMP error finds the fork's socket", async () => {
  const { instanceId } = await node.fork(snapshotId);
  const script = `const socket = dgram.createSocket("udp4");
    socket.on("error", ({ code }) => { console.log(code); process.exit(); });
    socket.connect(5, "${internet.address}", () => socket.send("x"));
    setTimeout(process.exit, 20000);`;
  expect((await node.exec(instanceId, ["node", "-e", script])).stdout).toBe("ECONNREFUSED\n");
});
