import { spawn } from "node:child_process";
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { afterAll, expect, onTestFinished, test } from "vitest";
import { RELAY_PORT } from "../../src/network/ports.js";
import { launch } from "../cli/cli.js";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { outsideHost } from "../support/outside-host.js";
import {
  enterOwnNamespaces,
  helperPids,
  host,
  loopbackResolver,
  resolves,
  withoutKvm,
} from "./support.js";

const GATEWAY = "100.64.0.1";
/** scripts/test unpacks it here. */
const SYSTEMD = "/usr/local/lib/barista-test-resolved";
/** This node finds its resolvers as a real one does, in the resolv.conf that is mounted below. */
const DROP_DNS_FLAG = "data:text/javascript,process.argv.splice(process.argv.indexOf('--dns'),2)";

enterOwnNamespaces();
withoutKvm();
const dir = mkdtempSync("/var/tmp/barista-dns-");
afterAll(() => rmSync(dir, { recursive: true }));
const useResolvers = (...addresses: string[]) =>
  writeFileSync(`${dir}/resolv.conf`, addresses.map((it) => `nameserver ${it}\n`).join(""));
useResolvers("127.0.0.53");
host(`mount --bind ${dir}/resolv.conf /etc/resolv.conf`);

const node = await nodeForFile({
  args: ["--subnet", "100.64.0.0/28"],
  execArgv: ["--import", DROP_DNS_FLAG],
});
// systemd-resolved asks no server unless the host has a link.
afterAll((await outsideHost()).close);
const id = await node.run(await busyboxImage());
const lookUp = async (name: string) =>
  (await node.exec(id, ["nslookup", "-type=a", "-timeout=5", name])).stdout;

/** The real program, with a /run and an /etc of its own. It sends `*.test` to 127.0.0.2. */
async function startResolved() {
  const etc = mkdtempSync(`${dir}/etc-`);
  mkdirSync(`${etc}/systemd`);
  const files = {
    passwd: "root:x:0:0::/:\nsystemd-resolve:x:990:990::/:\n",
    group: "root:x:0:\nsystemd-resolve:x:990:\n",
    hosts: "192.0.2.5 only-on-the-host\n",
    "machine-id": `${"ba".repeat(16)}\n`,
    "systemd/resolved.conf":
      "[Resolve]\nDNS=127.0.0.2\nFallbackDNS=\nDomains=~test\nLLMNR=no\nMulticastDNS=no\nDNSSEC=no\n",
  };
  for (const [name, text] of Object.entries(files)) writeFileSync(`${etc}/${name}`, text);
  const script = `chmod 755 ${etc}; mount -t tmpfs none /run; mount --bind ${etc} /etc
    mkdir /run/systemd
    export SYSTEMD_LOG_LEVEL=warning LD_LIBRARY_PATH=$(echo ${SYSTEMD}/usr/lib/*/systemd)
    exec $(find ${SYSTEMD} -type f -name systemd-resolved -path '*lib/systemd/*')`;
  const resolved = spawn("unshare", ["--mount", "sh", "-ec", script], {
    stdio: ["ignore", "ignore", "inherit"],
  });
  onTestFinished(async () => void (resolved.kill() && (await once(resolved, "exit"))));
  await eventually(() => host("ss -Hltn").includes("127.0.0.53%lo:53"));
  useResolvers("127.0.0.53");
}

test("a guest gets systemd-resolved's answers, over UDP and TCP", async () => {
  await loopbackResolver("127.0.0.2");
  await startResolved();
  expect(await lookUp("anything.test")).toContain("192.0.2.77");
  // Only the stub on 127.0.0.53 knows this one. Its upstream and its proxy on 127.0.0.54 do not.
  expect(await lookUp("only-on-the-host")).toContain("192.0.2.5");

  const question = "\\0\\42\\1\\1\\1\\0\\0\\1\\0\\0\\0\\0\\0\\0\\20only-on-the-host\\0\\0\\1\\0\\1";
  const overTcp = `nc ${GATEWAY} 53 -e sh -c 'printf "${question}"; head -c 52 >/tmp/answer'`;
  expect(await node.sh(id, `${overTcp}; tail -c 4 /tmp/answer | od -An -tu1`)).toMatch(
    /192 +0 +2 +5/,
  );
});

test("the doctor looks a name up from a guest, through the host's resolver", async () => {
  await startResolved();
  const { stdout } = await launch(["doctor"]).finish();
  expect(stdout).toMatch(/^ok +DNS +a guest looked up "localhost" through 127.0.0.53/m);
});

test("a guest follows the host to another resolver, also to one on IPv6", async () => {
  await loopbackResolver("::1");
  useResolvers("127.0.0.9");
  expect(await resolves(node, id, 2)).toBe(false);
  useResolvers("::1");
  expect(await resolves(node, id)).toBe(true);
});

test("a resolver that is absent or silent is passed over", async () => {
  const silent = createSocket("udp4");
  await once(silent.bind(53, "127.0.0.8"), "listening");
  onTestFinished(() => void silent.close());
  await loopbackResolver("127.0.0.2");
  useResolvers("127.0.0.9", "127.0.0.8", "127.0.0.2");
  expect(await lookUp("anything.test")).toContain("192.0.2.77");
});

test("a guest has DNS while the node is down", async () => {
  const resolver = await loopbackResolver("127.0.0.2");
  // Only a guest that got the answer to the first name asks for the second.
  const loop = `until nslookup -type=a first.test | grep -q 192.0.2.77; do sleep 0.2; done
    nslookup -type=a second.test`;
  useResolvers("127.0.0.9");
  await node.sh(id, `setsid sh -c '${loop}' >/dev/null 2>&1 </dev/null &`);
  await node.kill("SIGKILL");
  let asked = "";
  resolver.on("message", (question) => (asked += question));
  useResolvers("127.0.0.2");
  await eventually(() => asked.includes("second")).finally(() => node.launch());
});

test("a helper that could not get its port is replaced like any other", async () => {
  await loopbackResolver("127.0.0.2");
  useResolvers("127.0.0.2");
  await node.kill("SIGKILL");
  for (const pid of helperPids()) process.kill(pid, "SIGKILL");
  await eventually(() => !host(`ss -Hltu sport = ${RELAY_PORT}`));
  const squatter = createSocket("udp4");
  await once(squatter.bind(RELAY_PORT, GATEWAY), "listening");
  await node.launch().finally(() => squatter.close());
  await node.restart();
  await eventually(() => resolves(node, id, 2));
  expect(host("nft list tables").match(/_latch_/g)).toHaveLength(1);
});

test("a node has one helper, starts it again if it ends, and takes it along in the end", async () => {
  await loopbackResolver("127.0.0.2");
  useResolvers("127.0.0.2");
  const [first] = helperPids();
  await node.restart();
  const [second, ...others] = helperPids();
  expect([second === first, others]).toEqual([false, []]);
  process.kill(second, "SIGKILL");
  await eventually(() => resolves(node, id, 2));

  await node.destroy(id);
  await node.kill("SIGKILL");
  await eventually(() => helperPids().length === 0);
});
