import { createHash } from "node:crypto";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { symlink } from "node:fs/promises";
import { join } from "node:path";
import { Readable } from "node:stream";
import { create } from "@bufbuild/protobuf";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { refOf } from "../../src/bundles/index.js";
import {
  ErrorReason,
  PortAccess,
  CapsuleObjectType as Type,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { MountSchema } from "../../src/gen/barista/node/v1alpha1/volumes_pb.js";
import { run } from "../../src/host/programs.js";
import { Barista } from "../../src/sdk/index.js";
import { folderWith } from "../builds/context.js";
import { nodeForFile } from "../support/fixtures.js";
import { livesOf, runSession } from "../support/session.js";
import { takeApart } from "./support.js";

const node = await nodeForFile({ args: ["--listen", "127.0.0.1:0"] });
const admin = new Barista({ node: node.socket });
const { token } = await node.api.createKey({ key: { name: "dev", project: "red" } });
const developer = new Barista({ node: node.addresses[1], token });
afterAll(() => {
  for (const client of [admin, developer]) client.close();
});
afterEach(() => node.destroyAll());

const SECRET = "a-value-that-never-travels";
let file: Buffer;
let lives: string[];
beforeAll(async () => {
  await admin.secrets.set("KEY", SECRET, { domains: ["api.test"] });
  const id = await runSession(
    node,
    { network: { allowHostPorts: [22], secrets: { KEY: "KEY" } } },
    { policy: { ports: [{ port: 80, access: PortAccess.PUBLIC }] } },
  );
  lives = await livesOf(node, id);
  await admin.capsules.export(id, join(node.dir, "capsule"));
  file = readFileSync(join(node.dir, "capsule"));
});

type Parts = ReturnType<typeof takeApart>;
const objectOf = ({ objects }: Parts, type: Type) => objects.find((it) => it.type === type);

/** Without its bundle, which this node has, a capsule is a quarter of the size. */
function changed(change: (parts: Parts) => unknown, keepsBundle = false) {
  const parts = takeApart(file);
  const kept = parts.objects.filter(({ type }) => keepsBundle || type !== Type.BUNDLE);
  parts.objects.splice(0, Infinity, ...kept);
  change(parts);
  return Buffer.concat([...parts.putTogether()]);
}

const importing = (bytes: Buffer, options = {}, client = admin) =>
  client.capsules.import(Readable.from([bytes]), options);

async function expectNothingLeft() {
  expect([await admin.list(), await admin.capsules.list()]).toEqual([[], []]);
  // The one that is left is the source's.
  await expect.poll(() => admin.images(), { timeout: 30_000 }).toHaveLength(1);
  for (const folder of ["capsules", "instances", "snapshots"])
    await expect
      .poll(() => readdirSync(join(node.dataDir, folder)), { timeout: 30_000 })
      .toEqual([]);
}

test("no secret's value travels, and what was open of the host stays closed unless an administrator vouches", async () => {
  expect(file.includes(SECRET)).toBe(false);
  const small = changed(() => {});
  const { instanceId, degraded } = await importing(small, {}, developer);
  expect(degraded).toMatch(/stay closed.*the host's port 22, its public port 80.*the secrets KEY/);
  expect(await node.get(instanceId)).toMatchObject({
    project: "red",
    policy: { ports: [{ access: PortAccess.UNSPECIFIED }] },
    spec: { network: { allowHostPorts: [] } },
  });
  await expect(importing(small, { trust: true }, developer)).rejects.toThrow("administrator");
  const trusted = await importing(file, { trust: true });
  expect((await node.get(trusted.instanceId)).spec.network.allowHostPorts).toEqual([22]);
});

test("a bundle that the node lacks is used only if an administrator vouches for it", async () => {
  let ref = "";
  const foreign = changed((parts) => {
    const bundle = objectOf(parts, Type.BUNDLE);
    parts.objects.push({ ...bundle, name: "extra", data: Buffer.from("a stranger's program") });
    const files = parts.objects.filter(({ type }) => type === Type.BUNDLE);
    ref = refOf(
      files.map(({ name, data }) => ({
        path: name,
        hash: createHash("sha256").update(data).digest("hex"),
      })),
    );
    parts.content.source.snapshot.runtimeBundleRef = ref;
  }, true);
  await expect(importing(foreign)).rejects.toMatchObject({
    reason: ErrorReason.CAPSULE_INCOMPATIBLE,
    message: expect.stringContaining("--trust"),
  });
  expect(existsSync(join(node.dataDir, "bundles", ref))).toBe(false);
  const { instanceId } = await importing(foreign, { trust: true });
  await node.resume(instanceId, { requireMemory: true });
  expect(await livesOf(node, instanceId)).toEqual(lives);
  await node.destroyAll();
  await node.gc();
});

test.each([
  ["no capsule", () => Buffer.from("PK"), "not a capsule"],
  ["a flipped bit in the manifest", () => flipped(70), "does not match its checksum"],
  ["a flipped bit in an object", () => flipped(3_000_000), "does not match its checksum"],
  ["a lost end", () => file.subarray(0, 3_000_000), "ends too early"],
  [
    "a later format",
    () => changed(({ manifest }) => (manifest.schemaVersion = "barista.capsule/2")),
    "Upgrade Barista",
  ],
  [
    "a path that leads out",
    () => changed((it) => (objectOf(it, Type.MEMORY).name = "../../x.img")),
    "is not valid",
  ],
  [
    "the name of the store's own mark",
    () => changed((it) => (objectOf(it, Type.MEMORY).name = "used")),
    "is not valid",
  ],
  [
    "another processor",
    () => changed(({ content }) => (content.source.snapshot.cpuClass = "cpu-0")),
    "processor of class cpu-0",
  ],
  [
    "more memory than the node has",
    () => changed(({ content }) => (content.source.instance.resources.memMib = 4_000_000n)),
    "Ask for less",
  ],
  [
    "a folder of the host",
    () =>
      changed(({ content }) =>
        content.source.instance.spec.mounts.push(
          create(MountSchema, { path: "/host", source: { case: "hostPath", value: "/" } }),
        ),
      ),
    "mounts the host's folder",
  ],
  [
    "a file of a terabyte",
    () => changed((it) => (objectOf(it, Type.MEMORY).data = Buffer.of(0, 0, 1, 0, 0, 0, 0, 0))),
    "too large for its instance",
  ],
  [
    "a disk that is no archive",
    () => changed((it) => (objectOf(it, Type.DISK).data = Buffer.alloc(2000, "x"))),
    "cannot be unpacked",
  ],
])("%s is refused, and leaves nothing", async (_, make, message) => {
  await expect(importing(make())).rejects.toThrow(message);
  await expectNothingLeft();
});

function flipped(at: number) {
  const copy = Buffer.from(file.subarray(0, 100 << 20));
  copy[at] ^= 1;
  return copy;
}

test("no link and no .. in a disk's archive leads to the host's files", async () => {
  const [outside, folder] = [
    await folderWith(node.dir, {}),
    await folderWith(node.dir, { a: "", b: "" }),
  ];
  await symlink(outside, join(folder, "link"));
  const renames = ["s,^a$,link/a,", `s,^b$,../../../../../../../..${outside}/b,`].map(
    (it) => `--transform=${it}`,
  );
  await run("tar", ["-cPf", "disk.tar", ...renames, "link", "a", "b"], { cwd: folder });
  const hostile = changed(
    (it) => (objectOf(it, Type.DISK).data = readFileSync(join(folder, "disk.tar"))),
  );
  await expect(importing(hostile)).rejects.toThrow("cannot be unpacked");
  expect(readdirSync(outside)).toEqual([]);
  await expectNothingLeft();
});
