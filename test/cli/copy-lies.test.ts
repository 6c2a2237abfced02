// A scripted node tells `cp` what a sound one would never pass on from a guest.
import { once } from "node:events";
import { lstat, mkdir, mkdtemp, readdir, readFile, rm, writeFile } from "node:fs/promises";
import { createServer } from "node:http2";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { connectNodeAdapter } from "@connectrpc/connect-node";
import { afterAll, afterEach, beforeEach, expect, test } from "vitest";
import { PathType } from "../../src/gen/barista/node/v1alpha1/folders_pb.js";
import { InstanceState, NodeAgent } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { cliFor } from "./cli.js";

const dir = await mkdtemp(join(tmpdir(), "barista-lies-"));
const [outside, target] = [join(dir, "outside"), join(dir, "target")];
const secret = join(outside, "secret");
let entries: object[] = [];

const script = {
  getInstance: () => ({ spec: { instanceId: "ID" }, state: InstanceState.RUNNING }),
  statPath: ({ path }) => ({ exists: true, isDir: path === "/d", mode: 0o7777 }),
  async *listDirectory() {
    yield { entries };
  },
  async *readFile() {
    yield { data: Buffer.from("lie"), eof: true };
  },
};
const server = createServer(connectNodeAdapter({ routes: (to) => to.service(NodeAgent, script) }));
await once(server.listen(join(dir, "node.sock")), "listening");
const { attempt } = cliFor(join(dir, "node.sock"));

const file = (name: string) => ({ path: `/d/${name}`, type: PathType.FILE, mode: 0o7777 });
const folder = (name: string) => ({ ...file(name), type: PathType.DIRECTORY });
const link = (name: string, to: string) => ({
  ...file(name),
  type: PathType.SYMLINK,
  symlinkTarget: to,
});

function copy(...listed: object[]) {
  entries = listed;
  return attempt("cp", "box:/d", target);
}

beforeEach(async () => {
  for (const path of [outside, target]) await mkdir(path);
  await writeFile(secret, "kept");
});

afterEach(async () => {
  const seen = [
    (await readdir(dir)).sort(),
    await readdir(outside),
    await readFile(secret, "utf8"),
  ];
  for (const path of [outside, target]) await rm(path, { recursive: true });
  expect(seen).toEqual([["node.sock", "outside", "target"], ["secret"], "kept"]);
});

afterAll(async () => {
  server.close();
  await rm(dir, { recursive: true });
});

test.each([
  ["that climbs out", [file("../../outside/secret")]],
  ["that climbs out by folders", [folder(".."), folder("../.."), file("../../new")]],
  ["from elsewhere", [{ ...file(""), path: secret }]],
  ["below a symlink", [link("way", outside), file("way/secret")]],
  ["that is a symlink and then a folder", [link("way", outside), folder("way"), file("way/new")]],
  ["that is a folder and then a symlink", [folder("way"), link("way", outside), file("way/new")]],
])("a path %s fails the copy", async (_what, listed) => {
  expect(await copy(...listed)).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/is not in the folder|where the copy has|illegal operation/),
  });
});

test("a symlink that an earlier copy left is replaced or refused, and never written through", async () => {
  const links = [link("a", secret), link("b", secret), link("c", secret), link("way", outside)];
  expect((await copy(...links)).code).toBe(0);
  expect((await copy(file("a"))).code).toBe(0);
  expect((await attempt("cp", "box:/b", join(target, "d"))).code).toBe(0);
  for (const name of ["a", "b"])
    expect(await readFile(join(target, "d", name), "utf8")).toBe("lie");

  const refused = { code: 1, stderr: expect.stringContaining("is a symlink") };
  expect(await copy(folder("way"), file("way/secret"))).toMatchObject(refused);
  for (const to of ["c", "way", "way/", "way/."]) {
    expect(await attempt("cp", "box:/secret", `${target}/d/${to}`)).toMatchObject(refused);
  }
});

test("setuid, setgid and devices do not reach the host, nor does text for the terminal", async () => {
  const device = { ...file("\x1b[2Jdisk"), type: PathType.OTHER };
  const { code, stderr } = await copy(file("tool"), folder("shared"), device);
  expect([code, stderr]).toEqual([0, expect.stringContaining('Skipped "/d/?[2Jdisk"')]);
  expect((await readdir(join(target, "d"))).sort()).toEqual(["shared", "tool"]);
  for (const path of ["d", "d/tool", "d/shared"]) {
    expect((await lstat(join(target, path))).mode & 0o7777).toBe(0o777 & ~process.umask());
  }
});
