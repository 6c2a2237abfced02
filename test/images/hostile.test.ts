import { mkdirSync, readdirSync, statSync, writeFileSync } from "node:fs";
import { chmod } from "node:fs/promises";
import { join } from "node:path";
import { afterEach, expect, onTestFinished, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { key } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { heldFor, pidsOf } from "../support/host.js";
import {
  type Entry,
  file,
  folder,
  hardLink,
  layeredImage,
  program,
  shell,
  symlink,
} from "./layers.js";

const node = await nodeForFile();
const SECRET = "only the host knows this";
const UP = "../".repeat(10);
const MOUNT_POINTS = [".barista", ".barista-boot", "tmp", "run", "proc", "dev", "sys"];
const config = { Cmd: ["/bin/busybox", "sleep", "infinity"], Env: ["PATH=/bin"] };
const spec = { resources: { memMib: 128n, diskMib: 64n } };

// The images aim at this folder, which stands for the rest of the host.
const outside = join(node.dir, "outside");
const secret = join(outside, "secret");
for (const name of MOUNT_POINTS) mkdirSync(join(outside, name), { recursive: true });
writeFileSync(secret, SECRET.padEnd(4096));
const describeOutside = () => run("find", [outside, "-printf", "%p %y %m %U %n %s %T@ %C@\\n"]);
const untouched = await describeOutside();

const stored = () => readdirSync(join(node.dataDir, "images"));
const imageOf = (...layers: Entry[][]) => layeredImage({ layers: [shell(), ...layers], config });

afterEach(async () => {
  await node.destroyAll();
  await node.done(node.api.collectGarbage({ all: true, ...key() }));
  expect(stored()).toEqual([]);
  expect(await describeOutside()).toBe(untouched);
});

test("paths, links, setuid files and devices stay inside the image", async () => {
  const device = (await run("losetup", ["--find", "--show", "--read-only", secret])).trim();
  onTestFinished(async () => void (await run("losetup", ["--detach", device])));
  const numbers = (await run("stat", ["-c", "%t %T", device])).split(" ");
  const image = imageOf(
    [
      symlink("absolute", outside),
      symlink("relative", UP + outside),
      symlink("leak", secret),
      symlink("replaced", secret),
      symlink("chmodded", outside),
      ...["resolv.conf", "hosts", "hostname", "passwd"].map((it) => symlink(`etc/${it}`, secret)),
      program("setuid/busybox", "/bin/busybox", 0o6755),
      { path: "disk", type: "block", device: numbers.map((it) => Number.parseInt(it, 16)) },
      { path: "etc/group", type: "pipe" },
    ],
    [
      file(`${UP}${outside}/climbed`),
      file(`${outside}/rooted`),
      file("absolute/by-absolute"),
      file("relative/by-relative"),
      file("replaced", "new"),
      folder("chmodded", 0o777),
      hardLink("linked", "leak"),
      file("absolute/.wh.secret"),
    ],
  );
  const id = await node.run(image, spec);

  const reads = "leak linked disk relative/secret etc/resolv.conf etc/hosts etc/hostname";
  const seen = await node.sh(id, `for it in ${reads}; do busybox head -c 99 /$it; done 2>&1; :`);
  expect(seen).not.toContain(SECRET);
  expect(seen).toContain("nameserver");
  expect(await node.sh(id, "echo guest >/leak; echo /absolute/*")).toBe(
    ["by-absolute", "by-relative", "climbed", "rooted", "secret"]
      .map((name) => `/absolute/${name}`)
      .join(" "),
  );

  // Only the node's own folders stand between the host's users and these files.
  await chmod(node.dir, 0o755);
  const asNobody = (path: string) =>
    run("setpriv", ["--reuid=65534", "--regid=65534", "--clear-groups", "stat", path]);
  await asNobody(secret);
  const rootfs = join(node.dataDir, "images", stored()[0], "rootfs");
  expect(statSync(join(rootfs, "setuid/busybox")).mode & 0o4000).toBe(0o4000);
  await chmod(node.dataDir, 0o755);
  const roots = pidsOf(id).map((pid) => `/proc/${pid}/root`);
  for (const root of [rootfs, ...roots]) {
    await expect(asNobody(join(root, "setuid/busybox"))).rejects.toThrow("Permission denied");
  }
});

test.each([
  ["a root that is a link", [symlink(".", outside), file("written")]],
  ["a hard link to a file of the host", [hardLink("linked", UP + secret)]],
  ["a whiteout of the root", [file(".wh..")]],
  ["a whiteout of the root's parent", [file(".wh...")]],
])("an image with %s is refused, and leaves nothing", async (_, layer) => {
  await expect(node.pull(imageOf(layer))).rejects.toThrow(/umoci|unpack|root folder/);
  expect(stored()).toEqual([]);
});

const linksAt = (...names: string[]) => names.map((name) => symlink(name, join(outside, name)));

test("links where the runtime mounts and writes lead nowhere but into the image", async () => {
  const links = [...linksAt(".barista", ".barista-boot", "tmp", "run"), symlink("etc", outside)];
  const id = await node.run(imageOf(links), spec);
  const seen = await node.sh(id, `echo guest >/tmp/x; busybox cat /tmp/x ${secret} 2>&1; :`);
  expect(seen).toMatch(/^guest\n.*No such file/);
});

// Whether such an image boots is gVisor's choice.
test.each([
  ["links at /proc, /dev and /sys", linksAt("proc", "dev", "sys")],
  ["files at every mount point", [...MOUNT_POINTS, "etc"].map((name) => file(name))],
])("an image with %s runs apart from the host, or does not start", async (_, layer) => {
  const id = await node.create(imageOf(layer), spec);
  const { error } = await node.settle(node.api.startInstance({ instanceId: id, ...key() }));
  if (error) {
    expect(error.message).toContain("The sandbox did not start");
    expect(heldFor(id)).toEqual([]);
  } else {
    expect(await node.sh(id, `busybox cat ${secret} 2>&1; :`)).toContain("No such file");
  }
});
