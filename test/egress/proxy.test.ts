import { readdirSync, readFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { MAX_CONNECTIONS } from "../../src/egress/proxy/proxy.js";
import { RUN_ROOT } from "../../src/host/machine.js";
import { isRunning, kill } from "../../src/host/processes.js";
import { eventually } from "../support/driver.js";
import { nodeImage } from "../support/images.js";
import { curl, follow, nodeOnInternet } from "./guests.js";

const { internet, node, barista, run } = await nodeOnInternet();
await barista.secrets.set("KEY", "a value of some length", { domains: ["api.test"] });
const rules = { allowDomains: ["api.test", "files.test"], secrets: ["KEY"] };
const box = await run(rules);
const { nodeId } = await barista.info();

/** A proxy's socket is named after its process. */
const proxyPids = () =>
  readdirSync(`${RUN_ROOT}/egress.${nodeId}`).map((it) => Number.parseInt(it, 10));

test("the proxy holds no privilege", () => {
  const status = readFileSync(`/proc/${proxyPids()[0]}/status`, "utf8");
  expect(status).toMatch(/^Uid:(\t[1-9]\d+){4}$/m);
  expect(status).toMatch(/^CapEff:\t0+$/m);
});

test("events pass one by one, and their streams live through restarts of the node", async () => {
  const ways = ["--http2 https://api.test", "--http1.1 https://api.test", "https://files.test"];
  // The readers must not depend on a connection to the node.
  const reading = (way: string, n: number) => `setsid curl -sN ${way}/events >/events.${n} 2>&1 &`;
  await box.exec([...ways, "http://files.test"].map(reading).join("\n"));
  await eventually(() => internet.streams.size === 4);
  let sent = "";
  for (const signal of [undefined, "SIGTERM", "SIGKILL"] as const) {
    if (signal) await node.kill(signal);
    for (const stream of internet.streams) stream.write(`data: ${signal}\n\n`);
    sent += `data: ${signal}\n\n`;
    if (signal) await node.launch();
    await eventually(
      async () => (await node.sh(box.id, "cat /events.*; echo .")) === `${sent.repeat(4)}.`,
    );
  }
  await box.pause();
  await eventually(() => internet.streams.size === 0);
  await box.resume();
});

test("while the proxy is dead nothing passes, and it comes back by itself", async () => {
  const [pid] = proxyPids();
  const asking = `--resolve files.test:443:${internet.address} https://files.test`;
  await box.exec(
    `setsid sh -c 'until [ -e /enough ]; do curl -s ${asking}; echo $?; sleep .1; done' >/tries 2>&1 &`,
  );
  await eventually(async () => (await node.sh(box.id, "cat /tries")).includes("files.test"));
  // A node that is stopped cannot start another yet.
  node.process.kill("SIGSTOP");
  kill(pid);
  await eventually(async () => !(await isRunning(pid)));
  await setTimeout(500);
  const count = internet.requests.length;
  await setTimeout(3000);
  const passed = internet.requests.length - count;
  node.process.kill("SIGCONT");
  expect(passed).toBe(0);

  await eventually(() => internet.requests.length > count);
  // 7 is curl's code for a refused connection.
  expect(await node.sh(box.id, "touch /enough; cat /tries")).toMatch(/^7$/m);
  expect(await curl(box, '-H "X-Api-Key: $KEY" https://api.test/?last')).toBe("api.test");
  const { headers } = internet.requests.find(({ url }) => url === "/?last");
  expect(headers["x-api-key"]).toBe("a value of some length");
});

test("one instance's flood of connections and lookups leaves another served", async () => {
  const flooder = await run({ ...rules, memMib: 512 }, await nodeImage());
  const script = `
    const [net, dns] = [require("node:net"), require("node:dns")];
    let reset = 0;
    const hold = () => net.connect(443, "${internet.address}").resume()
      .on("connect", function () { this.write(Buffer.of(22)); })
      .on("error", () => ++reset === 50 && console.log("limited"));
    const resolver = new dns.Resolver({ timeout: 200, tries: 1 });
    const ask = () => resolver.resolve4("files.test", ask);
    for (let n = 0; n < 100; n++) ask();
    let opened = 0;
    setInterval(() => { for (let n = 0; n < 20 && opened++ < ${MAX_CONNECTIONS + 200}; n++) hold(); }, 10);`;
  await flooder.files.writeFile("/flood.js", script);
  const flood = await follow(flooder, "node /flood.js");
  await eventually(() => flood.printed.includes("limited"));
  for (const name of rules.allowDomains) expect(await curl(box, `https://${name}`)).toBe(name);
  await flooder.destroy();
});

test("a node that stops with no sandbox leaves no proxy", async () => {
  const pids = proxyPids();
  await box.pause();
  await node.kill();
  for (const pid of pids) await eventually(async () => !(await isRunning(pid)));
  await node.launch();
  await box.resume();
  expect(await curl(box, "https://api.test")).toBe("api.test");
});
