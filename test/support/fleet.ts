// A fleet whose nodes each have a network namespace, and share a switch with etcd, a bucket and a witness.
import { spawn } from "node:child_process";
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { mkdtemp } from "node:fs/promises";
import { join } from "node:path";
import { EXISTING_STATES } from "../../src/core/states.js";
import { Etcd } from "../../src/fleet/etcd.js";
import { remove } from "../../src/host/files.js";
import { run } from "../../src/host/programs.js";
import { type NodeSettings, startNode, type TestNode } from "./node.js";
import { freePort, SERVERS, startS3, startServer } from "./s3.js";

export const PEER_PORT = 7071;
export const STORE = "s3://sessions/fleet";

/** A process that holds a new network namespace. */
async function newNamespace() {
  const child = spawn("unshare", ["--net", "sh", "-c", "ip link set lo up; echo up; exec cat"], {
    stdio: ["pipe", "pipe", "inherit"],
  });
  await once(child.stdout, "data");
  const enter = ["nsenter", `--target=${child.pid}`, "--net"];
  const inside = (args: string[], input?: string) =>
    run(enter[0], [...enter.slice(1), ...args], { input });
  return { pid: child.pid, enter, inside, close: () => once(child.stdin.end() && child, "exit") };
}

/** A real etcd that takes only TLS, and only clients with its own certificate. */
export async function startEtcd(host: string) {
  const dir = await mkdtemp("/var/tmp/barista-test-etcd-");
  const [cert, key] = [join(dir, "cert.pem"), join(dir, "key.pem")];
  const request =
    "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=etcd";
  await run("openssl", [
    ...request.split(" "),
    "-addext",
    `subjectAltName=IP:${host}`,
    "-out",
    cert,
    "-keyout",
    key,
  ]);
  const port = freePort();
  const [url, peerUrl] = [`https://${host}:${port}`, `http://127.0.0.1:${freePort()}`];
  const flags = {
    "data-dir": join(dir, "data"),
    "listen-client-urls": url,
    "advertise-client-urls": url,
    "listen-peer-urls": peerUrl,
    "initial-advertise-peer-urls": peerUrl,
    "initial-cluster": `default=${peerUrl}`,
    "cert-file": cert,
    "key-file": key,
    "trusted-ca-file": cert,
    "client-cert-auth": true,
    "enable-grpc-gateway": false,
  };
  const options = { etcd: [url], etcdCa: cert, etcdCert: cert, etcdKey: key };
  const probe = new Etcd(options, "");
  const command = [
    `${SERVERS}-etcd/usr/bin/etcd`,
    ...Object.entries(flags).map(([name, it]) => `--${name}=${it}`),
  ];
  const stop = await startServer(command, {}, () => probe.get(["up"]));
  probe.close();
  const args = ["--etcd", url, "--etcd-ca", cert, "--etcd-cert", cert, "--etcd-key", key];
  return { port, options, args, close: () => stop().then(() => remove(dir)) };
}

export interface FleetNode extends TestNode {
  id: string;
  address: string;
  inside(args: string[], input?: string): Promise<string>;
  /** Refuses what it sends to these ports, or to all of them and what comes from there, until it is called without any. */
  cutOff(...ports: (number | "all")[]): Promise<unknown>;
}

export async function startFleet(
  count: number,
  settingsOf: (n: number) => NodeSettings = () => ({}),
) {
  const pool = Number(process.env.VITEST_POOL_ID ?? 0);
  // Guests take this range for the internet.
  const addressOf = (n: number) => `198.51.100.${pool * 16 + n + 1}`;
  const [here, link] = [addressOf(13), `testfleet${pool}`];
  const hub = await newNamespace();
  const hosts = await Promise.all(Array.from({ length: count }, newNamespace));
  const batch = (host: { inside: typeof hub.inside }, lines: string[]) =>
    host.inside(["ip", "-batch", "-"], `${lines.join("\n")}\n`);
  const ends = [...hosts.map(({ pid }) => `eth0 netns ${pid}`), `${link} netns ${process.pid}`];
  await batch(hub, [
    "link add switch up type bridge",
    ...ends.map((end, n) => `link add port${n} up master switch type veth peer name ${end}`),
  ]);
  await run("ip", ["-batch", "-"], {
    input: `address add ${here}/28 dev ${link}\nlink set ${link} up\n`,
  });
  for (const [n, host] of hosts.entries())
    await batch(host, [`address add ${addressOf(n)}/28 dev eth0`, "link set eth0 up"]);

  const [etcd, s3] = await Promise.all([startEtcd(here), startS3(here)]);
  const witness = await startWitness(here);

  async function startOne(n: number): Promise<FleetNode> {
    const { enter, inside } = hosts[n];
    const { args = [], ...rest } = settingsOf(n);
    const address = `${addressOf(n)}:${PEER_PORT}`;
    const fleetArgs = [
      "--store",
      STORE,
      ...etcd.args,
      "--advertise",
      address,
      "--lost-after",
      "4s",
      "--gateway",
      `${addressOf(n)}:8080`,
    ];
    const node = await startNode({
      ...rest,
      enter,
      env: { ...s3.env, ...rest.env },
      args: [...fleetArgs, ...args],
    });
    const cutOff = (...ports: (number | "all")[]) => {
      const rules = ports.map((port) =>
        port === "all"
          ? `add rule ip cut out oif eth0 meta l4proto tcp reject with tcp reset\nadd rule ip cut in iif eth0 meta l4proto tcp reject with tcp reset`
          : `add rule ip cut out oif eth0 tcp dport ${port} reject with tcp reset`,
      );
      const table =
        "table ip cut\ndelete table ip cut\ntable ip cut { chain out { type filter hook output priority 0; }; chain in { type filter hook input priority 0; }; }";
      return inside(["nft", "-f", "-"], `${[table, ...rules].join("\n")}\n`);
    };
    return Object.assign(node, {
      id: (await node.api.getNodeInfo({})).nodeId,
      address,
      inside,
      cutOff,
    });
  }
  // They start at once, and so race to found the fleet.
  const nodes = await Promise.all(hosts.map((_, n) => startOne(n)));

  async function mend() {
    await Promise.all(nodes.map((it) => it.cutOff()));
    await Promise.all(nodes.map((it) => it.isUp || it.launch()));
  }

  async function close() {
    await mend();
    for (const node of nodes) {
      const { instances } = await node.api.listInstances({
        states: EXISTING_STATES,
        pageSize: 100,
      });
      for (const { spec } of instances.filter((it) => it.nodeId === node.id))
        await node.destroy(spec.instanceId);
    }
    await Promise.all(nodes.map((it) => it.kill().then(() => remove(it.dir))));
    await Promise.all([etcd.close(), s3.close(), witness.close()]);
    await run("ip", ["link", "delete", link]);
    await Promise.all([hub, ...hosts].map((it) => it.close()));
  }
  return {
    nodes,
    etcd,
    s3,
    witness,
    mend,
    close,
    token: () => readFileSync(join(nodes[0].dataDir, "token"), "utf8").trim(),
  };
}

/** Hears what workloads/counter.cjs says. A count that comes twice has come from two copies of one memory. */
async function startWitness(host: string) {
  const heard = new Set<string>();
  const repeats: string[] = [];
  const lastFrom = new Map<string, { address: string; count: number }>();
  const socket = createSocket("udp4").on("message", (data, { address }) => {
    const text = String(data);
    if (heard.has(text)) repeats.push(text);
    heard.add(text);
    const [secret, count] = text.split(" ");
    lastFrom.set(secret, { address, count: Number(count) });
  });
  await once(socket.bind(0, host), "listening");
  return {
    address: `${host}:${socket.address().port}`,
    repeats,
    lastFrom,
    close: () => socket.close(),
  };
}
