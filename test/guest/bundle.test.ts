import { copyFile, mkdir, mkdtemp, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, expect, test } from "vitest";
import { codeCacheOf } from "../../src/bundles/code-cache.js";
import { BundleStore, guestCommand, guestFiles } from "../../src/bundles/index.js";
import { nodeCommand } from "../../src/core/guest-command.js";
import { BOOTSTRAP_FILE, GUEST_BOOT_DIR, GUEST_BUNDLE_DIR } from "../../src/core/guest-layout.js";
import { remove } from "../../src/host/files.js";
import { findProgram, run as runOnHost } from "../../src/host/programs.js";
import { launch, run, sh, tempDir, writeBootstrap } from "./agent.js";

const storeDir = await mkdtemp("/var/tmp/barista-bundles-");
afterAll(() => remove(storeDir));
const store = new BundleStore(storeDir);
const bundle = store.path(await store.add(await guestFiles()));

test("the agent's code cache is the same each time, and V8 accepts it under the agent's flags", async () => {
  const [script, cache] = [`${bundle}/guest/agent.cjs`, `${bundle}/guest/agent.cache`];
  expect((await codeCacheOf(script)).equals(await readFile(cache))).toBe(true);

  const node = nodeCommand(await guestCommand(bundle));
  const flags = node.slice(node.indexOf(`${GUEST_BUNDLE_DIR}/bin/node`) + 1);
  const check = `const [source, cachedData] = process.argv.slice(1).map((it) => fs.readFileSync(it));
    new vm.Script(String(source), { cachedData }).cachedDataRejected`;
  const args = [...flags, "--print", check, script, cache];
  expect(await runOnHost(process.execPath, args, { env: { NODE_OPTIONS: "" } })).toBe("false\n");
});

test("the bundle's command needs nothing from the image, and heeds nothing in it", async () => {
  const root = await tempDir();
  for (const dir of [GUEST_BUNDLE_DIR, GUEST_BOOT_DIR, "dev", "proc", "etc/ssl"]) {
    await mkdir(join(root, dir), { recursive: true });
  }
  await copyFile(findProgram("busybox") ?? "busybox", join(root, "busybox"));
  // Any library will do, since one that is preloaded shows in the memory map.
  await copyFile(join(bundle, "guest/koffi.node"), join(root, "preloaded.so"));
  await writeFile(join(root, "etc/ld.so.preload"), "/preloaded.so\n");
  await writeFile(join(root, "etc/ssl/openssl.cnf"), "[ broken");
  await writeFile(join(root, "etc/passwd"), "app:x:1000:1000::/home/app:/bin/sh\n");
  await writeFile(join(root, "etc/group"), "app:x:1000:\nstaff:x:50:app\n");
  const port = await writeBootstrap(join(root, GUEST_BOOT_DIR, BOOTSTRAP_FILE), {
    startCmd: ["/busybox", "sleep", "600"],
    env: { NODE_OPTIONS: "--require=/nonesuch", LD_PRELOAD: "/preloaded.so" },
  });

  const { argv, env } = await guestCommand(bundle);
  const enter = sh(`set -e; root=$1 chroot=$(command -v chroot)
    mount --bind -o ro "$0/guest" "$root${GUEST_BUNDLE_DIR}"
    mount --rbind /dev "$root/dev"; mount -t proc proc "$root/proc"
    shift; exec env -i ${Object.entries(env)
      .map((pair) => pair.join("="))
      .join(" ")} "$chroot" "$root" "$@"`);
  const guest = await launch([...enter, bundle, root, ...argv], port);

  expect((await guest.health({})).startError).toBe("");
  const script = (text: string) => ["/busybox", ...sh(text)];
  const { stdout: maps } = await run(guest, script("/busybox cat /proc/$PPID/maps"));
  const mapped = new Set(maps.match(/(?<= )\/[^/\s]+/g));
  expect([...mapped]).toEqual([GUEST_BUNDLE_DIR]);
  const app = await run(guest, script("/busybox id -G; echo $HOME $NODE_OPTIONS"), { user: "app" });
  expect(app.stdout).toBe("1000 50\n/home/app --require=/nonesuch\n");
});
