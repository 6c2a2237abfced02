import { createHash } from "node:crypto";
import { existsSync, readFileSync, statSync } from "node:fs";
import {
  chmod,
  copyFile,
  cp,
  mkdir,
  mkdtemp,
  realpath,
  rename,
  symlink,
  writeFile,
} from "node:fs/promises";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { hasErrno } from "../../src/core/errors.js";
import { remove } from "../../src/host/files.js";
import { sharedLibrariesOf } from "../../src/host/libraries.js";
import { run } from "../../src/host/programs.js";
import { addHostNode, makeImage } from "../../src/images/make-image.js";

/** The one that has apt's Python packages, whichever comes first on the PATH. */
export const SYSTEM_PYTHON = "/usr/bin/python3";

const BUSYBOX = "/bin/busybox";
const BASH = "/bin/bash";
const CURL = "/usr/bin/curl";
const CACHE_DIR = join(tmpdir(), `barista-test-images-${process.getuid?.()}`);
const RECIPES = [import.meta.url, new URL("../../src/images/make-image.ts", import.meta.url)];
const CONFIG = { cmd: ["sleep", "infinity"], env: { PATH: "/usr/bin:/bin" } };

/** An image with every busybox applet, and the users `root` and `app` (1000). It only sleeps. */
export function busyboxImage(): Promise<string> {
  return cachedImage("busybox", [BUSYBOX], addBusybox);
}

/** The busybox image with the Node.js that runs the tests. */
export function nodeImage(): Promise<string> {
  return cachedImage("node", [BUSYBOX, process.execPath], async (rootfs) => {
    await addBusybox(rootfs);
    await addHostNode(rootfs);
  });
}

/** The busybox image with the distribution's curl, and no list of authorities. */
export function curlImage(): Promise<string> {
  return busyboxWith(CURL);
}

export function rsyncImage(): Promise<string> {
  return busyboxWith("/usr/bin/rsync");
}

function busyboxWith(program: string): Promise<string> {
  return cachedImage(basename(program), [BUSYBOX, program], async (rootfs) => {
    await addBusybox(rootfs);
    await addProgram(rootfs, program);
  });
}

/** Copies one of the host's programs, with its libraries. */
export async function addProgram(rootfs: string, program: string): Promise<void> {
  const { loader, libraries } = await sharedLibrariesOf(program);
  for (const path of [program, loader, ...libraries])
    await cp(path, join(rootfs, path), { dereference: true });
}

/** Stands in for python:3.12. It is the busybox image with the distribution's Python and bash. */
export function pythonImage(): Promise<string> {
  return cachedImage("python", [BUSYBOX, SYSTEM_PYTHON, BASH], async (rootfs) => {
    await addBusybox(rootfs);
    const needs = await Promise.all([SYSTEM_PYTHON, BASH].map(sharedLibrariesOf));
    const libraries = needs.flatMap(({ loader, libraries }) => [loader, ...libraries]);
    const modules = `/usr/lib/${basename(await realpath(SYSTEM_PYTHON))}`;
    for (const path of [SYSTEM_PYTHON, BASH, ...libraries, modules]) {
      // The folder config-* is for compiling against Python, and is half of the size.
      const filter = (from: string) => !from.includes("/config-") && existsSync(from);
      await cp(path, join(rootfs, path), { recursive: true, dereference: true, filter });
    }
    await symlink("python3", join(rootfs, "usr/bin/python"));
  });
}

export async function addBusybox(rootfs: string): Promise<void> {
  for (const dir of ["bin", "etc", "root", "home/app", "tmp"]) {
    await mkdir(join(rootfs, dir), { recursive: true });
  }
  await chmod(join(rootfs, "tmp"), 0o1777);
  await run("chown", ["1000:1000", join(rootfs, "home/app")]);
  await copyFile(BUSYBOX, join(rootfs, "bin/busybox"));
  for (const applet of (await run(BUSYBOX, ["--list"])).trim().split("\n")) {
    if (applet !== "busybox") await symlink("busybox", join(rootfs, "bin", applet));
  }
  await writeFile(
    join(rootfs, "etc/passwd"),
    "root:x:0:0:root:/root:/bin/sh\napp:x:1000:1000:app:/home/app:/bin/sh\n",
  );
  await writeFile(join(rootfs, "etc/group"), "root:x:0:\napp:x:1000:\n");
}

/** Two workers may both make an image. The first to rename its copy into place wins. */
export async function cachedImage(
  name: string,
  programs: string[],
  fill: (rootfs: string) => Promise<void>,
): Promise<string> {
  const key = createHash("sha256");
  for (const recipe of RECIPES) key.update(readFileSync(new URL(recipe)));
  for (const path of programs) key.update(`${path} ${statSync(path).mtimeMs}\n`);
  const layout = join(CACHE_DIR, `${name}-${key.digest("hex").slice(0, 16)}`);

  if (!existsSync(layout)) {
    await mkdir(CACHE_DIR, { recursive: true, mode: 0o700 });
    const draft = await mkdtemp(`${layout}.draft-`);
    try {
      await makeImage(draft, "latest", fill, CONFIG);
      await rename(draft, layout);
    } catch (error) {
      if (!hasErrno(error, "ENOTEMPTY")) throw error;
    } finally {
      await remove(draft);
    }
  }
  return `oci:${layout}:latest`;
}
