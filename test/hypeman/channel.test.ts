import { createPrivateKey, X509Certificate } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import { connect as connectTls } from "node:tls";
import { Code } from "@connectrpc/connect";
import { expect, onTestFinished, test } from "vitest";
import { openGuestChannel } from "../../src/channel/guest-channel.js";
import { GUEST_PORT } from "../../src/core/guest-layout.js";
import { opened } from "../../src/core/opened.js";
import { run } from "../../src/host/programs.js";
import { refusal } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { provide } from "../support/runtimes.js";

const settings = await provide("hypeman");
const { daemon } = settings;
const node = await nodeForFile({ ...settings, hypervisor: "Firecracker" });
const SECRET = "a-secret-of-the-workload";

async function runGuest() {
  const resources = { memMib: 256n, vcpu: 1, diskMib: 64n };
  const id = await node.run(await busyboxImage(), { resources, process: { env: { SECRET } } });
  const file = join(node.dataDir, "instances", id, "vm.json");
  const [vm] = (await daemon.tagged("barista.instance_id", id)).vms;
  const [token] = /[0-9a-f]{64}/.exec(await node.sh(id, "head -c 66 /.barista-boot/bootstrap"));
  return { id, file, vm, token, ...JSON.parse(readFileSync(file, "utf8")).identities };
}
const [mine, sibling] = [await runGuest(), await runGuest()];

/** Calls the first guest. The caller checks nothing of it, so any refusal is the guest's. */
function health(identity: { key?: string; certificate?: string } | "plain", token: string) {
  const to = { host: mine.vm.network.ip, port: GUEST_PORT };
  const channel = openGuestChannel({
    token,
    isAlive: async () => true,
    connect(signal) {
      if (identity === "plain") return opened(connect(to), "connect", signal);
      const { key, certificate: cert } = identity;
      const options = { ...to, key, cert, ALPNProtocols: ["h2"], rejectUnauthorized: false };
      return opened(connectTls(options), "secureConnect", signal);
    },
  });
  onTestFinished(() => channel.close());
  return channel.client.health({});
}

test("a guest serves its own host's certificate with its own token", async () => {
  expect((await health(mine.host, mine.token)).alive).toBe(true);
});

test.each([
  ["a sibling's host certificate", sibling.host],
  ["a sibling's own certificate", sibling.guest],
  ["its own certificate", mine.guest],
  ["no certificate", {}],
  ["no TLS", "plain"],
])("a guest refuses %s, even with the right token", async (_, identity) => {
  await expect(health(identity, mine.token)).rejects.toThrow();
});

test("a guest refuses a wrong token, even with the right certificate", async () => {
  for (const token of [sibling.token, ""]) {
    expect((await refusal(health(mine.host, token))).code).toBe(Code.Unauthenticated);
  }
});

test("the authority's key is nowhere, and the guest has only its own", async () => {
  const authority = new X509Certificate(mine.host.authority);
  const pattern = "-----BEGIN PRIVATE KEY-----[^-]+-----END PRIVATE KEY-----";
  const found = await run("grep", [
    "-rzhaoE",
    "--exclude-dir=bundles",
    "-e",
    pattern,
    node.dataDir,
  ]);
  const keys = found
    .split("\0")
    .filter(Boolean)
    .map((it) => it.replaceAll("\\n", "\n"));
  expect(keys).toHaveLength(4);
  expect(keys.filter((key) => authority.checkPrivateKey(createPrivateKey(key)))).toEqual([]);
  expect(await node.sh(mine.id, "grep -ac 'BEGIN PRIVATE KEY' /.barista-boot/*")).toBe("1");
});

test("a VM has what was asked for, shares only the agent's volume, and shows no secret", async () => {
  expect(mine.vm).toMatchObject({
    hypervisor: "firecracker",
    size: "454MB",
    vcpus: 1,
    overlay_size: "64MB",
    volumes: [{ ...sibling.vm.volumes[0], readonly: true }, { readonly: true }],
  });
  expect(mine.vm.volumes[1].volume_id).not.toBe(sibling.vm.volumes[1].volume_id);
  const [{ version }] = (await node.api.getNodeInfo({})).runtimes;
  expect(mine.vm.volumes[0].volume_id).toContain(version.slice(0, 20));

  expect(await node.sh(mine.id, "echo $SECRET")).toBe(SECRET);
  const visible = JSON.stringify(daemon.requests);
  for (const secret of [SECRET, mine.token, "PRIVATE KEY"]) expect(visible).not.toContain(secret);
});

test("the node refuses a sibling that answers in its guest's place", async () => {
  // The sibling would let this node in, so only the node's own check stands in the way.
  const record = readFileSync(mine.file, "utf8");
  const host = { ...sibling.host, authority: mine.host.authority };
  const misled = {
    ...JSON.parse(record),
    vmId: sibling.vm.id,
    identities: { guest: mine.guest, host },
  };
  await node.kill();
  await daemon.sdk.instances.delete(mine.vm.id);
  writeFileSync(mine.file, JSON.stringify(misled));
  await node.launch();
  expect(await refusal(node.exec(mine.id, ["true"]))).toMatchObject({
    reason: "GUEST_UNREACHABLE",
    message: expect.stringContaining("certificate"),
  });
});
