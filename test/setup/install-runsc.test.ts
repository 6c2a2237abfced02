import { once } from "node:events";
import { mkdir, mkdtemp, readdir, readFile, writeFile } from "node:fs/promises";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { remove } from "../../src/host/files.js";
import { ARCH } from "../../src/host/machine.js";
import { run } from "../../src/host/programs.js";
import { inspectRunsc } from "../../src/runtimes/runsc/binary.js";
import { describeRunsc, ensureRunsc } from "../../src/setup/install-runsc.js";

const ARCHIVE = "gvisor.tar.bz2";

function writeRunsc(dir: string, version: string): Promise<void> {
  const script = `#!/bin/sh\necho "runsc version ${version}"\n`;
  return writeFile(join(dir, "runsc"), script, { mode: 0o755 });
}

/** A host with Debian's runsc, and a loopback site that is laid out as gVisor's releases are. */
async function hostAndSite(offered = "release-20260817.0") {
  const dir = await mkdtemp(join(tmpdir(), "barista-setup-"));
  onTestFinished(() => remove(dir));
  const installDir = join(dir, "installed");
  await mkdir(installDir);
  await writeRunsc(installDir, "0.0~20240729.0");

  const site = join(dir, ARCH);
  await mkdir(join(site, "gvisor-bin"), { recursive: true });
  await writeRunsc(site, offered);
  await writeFile(join(site, "gvisor-bin/gvisor_sentry"), "sentry");
  await run("tar", ["-cjf", ARCHIVE, "runsc", "gvisor-bin"], { cwd: site });
  const checksumPath = join(site, `${ARCHIVE}.sha512`);
  await writeFile(checksumPath, await run("sha512sum", [ARCHIVE], { cwd: site }));

  const server = createServer(({ url = "" }, response) => {
    readFile(join(dir, url)).then(
      (content) => response.end(content),
      () => response.writeHead(404).end(),
    );
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => server.close().closeAllConnections());
  const releaseUrl = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;

  const ensure = async (overrides: { releaseUrl?: string } = {}) => {
    const lines: string[] = [];
    const present = await inspectRunsc(join(installDir, "runsc"));
    const say = (line: string) => lines.push(line);
    const runsc = await ensureRunsc({ present, installDir, releaseUrl, say, ...overrides });
    return { runsc, said: lines.join("\n") };
  };
  return { installDir, checksumPath, ensure };
}

test("a verified release replaces an old runsc, with its helpers, and only once", async () => {
  const { installDir, ensure } = await hostAndSite();
  const { runsc } = await ensure();
  expect(runsc).toMatchObject({ path: join(installDir, "runsc"), release: 20260817 });
  expect(await readFile(join(installDir, "gvisor-bin/gvisor_sentry"), "utf8")).toBe("sentry");
  expect(await readdir(installDir)).toEqual(["gvisor-bin", "runsc"]);
  expect(await ensure()).toEqual({ runsc, said: "" });
});

test.each([
  ["is wrong", (path: string) => writeFile(path, `${"0".repeat(128)}  ${ARCHIVE}`), "not match"],
  ["is a web page", (path: string) => writeFile(path, "<html>"), "holds no SHA-512"],
  ["is endless", (path: string) => writeFile(path, "0".repeat(1 << 20)), "larger than"],
  ["is missing", remove, "answered 404"],
])("a release whose checksum %s is not installed, and setup says so", async (_, spoil, why) => {
  const { installDir, checksumPath, ensure } = await hostAndSite();
  await spoil(checksumPath);
  const { runsc, said } = await ensure();
  expect(said).toContain(why);
  expect(describeRunsc(runsc)).toContain("an old release");
  expect((await inspectRunsc(runsc.path)).release).toBe(20240729);
  expect(await readdir(installDir)).toEqual(["runsc"]);
});

test("a download that is no usable runsc does not replace a usable one", async () => {
  const { runsc } = await (await hostAndSite("release-20220101.0")).ensure();
  expect((await inspectRunsc(runsc.path)).release).toBe(20240729);
});

test("asked for the distribution's, setup keeps an old runsc and downloads nothing", async () => {
  const { ensure } = await hostAndSite();
  expect(await ensure({ releaseUrl: undefined })).toMatchObject({
    runsc: { release: 20240729 },
    said: "",
  });
});
