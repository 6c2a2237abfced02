// The kernel of microVMs. Its package is unpacked and never installed, so the host boots as before.
import { existsSync } from "node:fs";
import { copyFile, mkdir, readdir, readFile, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { renameDurably } from "../host/files.js";
import { run } from "../host/programs.js";
import { syncFileSystem } from "../host/space.js";
import { aptGet, hostDistribution, updatePackageLists } from "./apt.js";
import { hostError, type Say } from "./report.js";
import { withStaging } from "./staging.js";

/** A metapackage, which depends on the package of the current kernel. */
const KERNEL_PACKAGE = "linux-image-cloud-amd64";
/** What a guest needs to find its disks and its network, and to mount its root. */
const MODULES = ["virtio_mmio", "virtio_blk", "virtio_net", "overlay", "erofs", "ext4"];
const UNPACK_TIMEOUT_MS = 600_000;

/** Puts Debian's cloud kernel, its modules and a busybox in `dir`, unless that exists. */
export async function ensureGuestKernel(dir: string, say: Say): Promise<void> {
  if (existsSync(dir)) return;
  const kernelPackage = await findKernelPackage(dir, say);
  say(`Downloading ${kernelPackage} and busybox-static with apt. Neither is installed.`);
  await withStaging(dirname(dir), async (staging) => {
    await aptGet(["download", kernelPackage, "busybox-static"], staging);
    for (const name of await readdir(staging)) {
      await run("dpkg", ["--extract", name, "unpacked"], {
        cwd: staging,
        timeoutMs: UNPACK_TIMEOUT_MS,
      });
    }
    const draft = join(staging, "draft");
    await pickFiles(join(staging, "unpacked"), draft);
    await syncFileSystem(draft);
    await renameDurably(draft, dir);
  });
}

async function findKernelPackage(dir: string, say: Say): Promise<string> {
  if ((await hostDistribution()).usesApt) {
    await updatePackageLists(say);
    const needs = await run("apt-cache", ["depends", KERNEL_PACKAGE]).catch(() => "");
    const name = /Depends: (linux-image-\S+)/.exec(needs)?.[1];
    if (name) return name;
  }
  throw hostError(
    `The guest kernel is Debian's ${KERNEL_PACKAGE}, which this host's packages lack. Run "sudo barista setup --microvm" on Debian, in a container if you like, and copy ${dir} from there.`,
  );
}

async function pickFiles(unpacked: string, to: string): Promise<void> {
  const paths = (await readdir(unpacked, { recursive: true })).map((path) => join(unpacked, path));
  const find = (pattern: RegExp) => paths.find((path) => pattern.test(path));
  const kernel = find(/\/boot\/vmlinuz-[^/]+$/);
  const busybox = find(/\/bin\/busybox$/);
  if (!kernel || !busybox) throw new Error("The packages hold no kernel, or no busybox.");
  await mkdir(join(to, "modules"), { recursive: true });
  await copyFile(kernel, join(to, "vmlinuz"));
  await copyFile(busybox, join(to, "busybox"));
  await writeFile(join(to, "release"), `${basename(kernel).slice("vmlinuz-".length)}\n`);

  const added = new Set<string>();
  async function addModule(name: string): Promise<void> {
    const packed = find(new RegExp(`/${name.replace(/[-_]/g, "[-_]")}\\.ko(\\.xz)?$`));
    // A module that has no file is built into the kernel.
    if (!packed || added.has(packed)) return;
    if (packed.endsWith(".xz")) await run("xz", ["--decompress", packed]);
    const content = await readFile(packed.replace(/\.xz$/, ""));
    const needs = /\0depends=([^\0]*)/.exec(content.toString("latin1"))?.[1] ?? "";
    for (const needed of needs.split(",").filter(Boolean)) await addModule(needed);
    const order = String(added.add(packed).size).padStart(2, "0");
    await writeFile(join(to, "modules", `${order}-${name}.ko`), content);
  }
  for (const name of MODULES) await addModule(name);
}
