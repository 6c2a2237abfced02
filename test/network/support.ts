import { execFileSync } from "node:child_process";
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { createServer, isIPv6 } from "node:net";
import koffi from "koffi";
import { onTestFinished } from "vitest";
import type { TestNode } from "../support/node.js";

const CLONE_NEWNS = 0x20000;
const CLONE_NEWNET = 0x40000000;

/** Runs a shell line on the host, which is the test's own namespace. */
export const host = (line: string) => execFileSync("sh", ["-ec", line], { encoding: "utf8" });

/** Moves this test file, and all that it starts from now on, to new network and mount namespaces. */
export function enterOwnNamespaces() {
  const unshare = koffi.load(null).func("int unshare(int)");
  if (unshare(CLONE_NEWNET | CLONE_NEWNS) !== 0) throw new Error(`unshare: errno ${koffi.errno()}`);
  host("mount --make-rprivate /; ip link set lo up");
}

/**
 * After `enterOwnNamespaces`, makes each trial boot on KVM fail at once. Where KVM hangs, one keeps a
 * processor busy for ten seconds. The tests of the host's checks and of the accelerator make real ones.
 */
export function withoutKvm() {
  host("[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm");
}

/** What a TCP server says to an instance, or else "refused" or "timed out". */
export async function dial(node: TestNode, id: string, address: string, port = 80, seconds = 30) {
  // With -e, nc needs no open stdin to wait for the answer.
  const line = `nc -w ${seconds} ${address} ${port} -e sh -c 'head -n 1 >&2'`;
  const { stderr } = await node.exec(id, ["sh", "-c", line]);
  return /refused|timed out/.exec(stderr)?.[0] ?? stderr.trim();
}

/** A server for the current test that says "host", and its port. */
export async function hostListener(address: string) {
  const server = createServer((socket) => socket.on("error", () => {}).end("host\n"));
  await once(server.listen(0, address), "listening");
  onTestFinished(() => void server.close());
  return server.address().port;
}

/** It answers only questions from loopback. Every name is 192.0.2.77. */
export async function loopbackResolver(at: string) {
  const resolver = createSocket(isIPv6(at) ? "udp6" : "udp4");
  resolver.on("message", (question, { address, port }) => {
    if (!/^(127\.|::1$)/.test(address)) return;
    // The question comes back as a reply with one answer: its own name, type A, and the address.
    const answer = Buffer.from("c00c000100010000003c0004c000024d", "hex");
    const reply = Buffer.concat([question.subarray(0, question.indexOf(0, 12) + 5), answer]);
    reply.set([0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0], 2);
    resolver.send(reply, port, address);
  });
  await once(resolver.bind(53, at), "listening");
  onTestFinished(() => void resolver.close());
  return resolver;
}

/** The network helpers in the test's own namespace. */
export function helperPids() {
  const owners = host("ss -Hlunp").matchAll(/"barista-net",pid=(\d+)/g);
  return [...owners].map(([, pid]) => Number(pid));
}

/** Where no answer is expected, fewer `seconds` save time. */
export async function resolves(node: TestNode, id: string, seconds = 20) {
  const { stdout } = await node.exec(id, [
    "nslookup",
    "-type=a",
    `-timeout=${seconds}`,
    "anything.test",
  ]);
  return stdout.includes("192.0.2.77");
}
