// Installs the package with the real npm 11 and 12, from the cache that scripts/npm-cache fills.
import { createHash } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";
import { cp, mkdir, mkdtemp, readdir } from "node:fs/promises";
import { dirname, join } from "node:path";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { remove } from "../../src/host/files.js";
import { run } from "../../src/host/programs.js";
import { cliFor, Launched } from "../cli/cli.js";
import { see, startBrowser } from "../console/browser.js";
import { modelOver, onStdio } from "../mcp/client.js";
import { IS_FULL } from "../support/extent.js";
import { busyboxImage } from "../support/images.js";
import { startNode } from "../support/node.js";
import { CHECKOUT, packCheckout } from "./pack.js";

const hash = createHash("sha256");
for (const name of ["scripts/npm-cache", "package-lock.json"]) {
  hash.update(readFileSync(join(CHECKOUT, name)));
}
const FETCHED = `/var/cache/barista-test/npm-${hash.digest("hex").slice(0, 16)}`;
const NEW_NODE = join(FETCHED, "node/bin/node");
const COMMIT = "git -c user.name=test -c user.email=test@localhost commit -qm all";

const dir = await mkdtemp("/var/tmp/barista-install-");
const repository = join(dir, "repository");
let tarball: string;

beforeAll(async () => {
  if (!existsSync(FETCHED)) throw new Error(`${FETCHED} is missing. Run "sudo scripts/npm-cache".`);
  tarball = await packCheckout(dir);
  const files = await run("git", ["ls-files", "-z", "--cached", "--others", "--exclude-standard"], {
    cwd: CHECKOUT,
  });
  for (const name of files.split("\0").filter((it) => it && existsSync(join(CHECKOUT, it)))) {
    await cp(join(CHECKOUT, name), join(repository, name));
  }
  await run("sh", ["-c", `git init -q && git add . && ${COMMIT}`], { cwd: repository });
});

afterAll(() => remove(dir));

/** Runs `npm install --global` on a host with no compiler, and returns the installed command. */
async function install(npm: number, args: string[], node = NEW_NODE) {
  const prefix = await mkdtemp(join(dir, "prefix-"));
  await mkdir(join(prefix, "lib"));
  const env = {
    PATH: `${FETCHED}/npm-${npm}/bin:${dirname(node)}:/usr/bin:/bin`,
    CC: "false",
    CXX: "false",
    npm_config_cache: join(FETCHED, "cache"),
    npm_config_offline: "true",
    npm_config_prefix: prefix,
    // This keeps better-sqlite3 12 from looking for a binary on the internet.
    npm_config_build_from_source: "true",
  };
  // `npm test` has set these for its own scripts.
  const unset = Object.keys(process.env)
    .filter((name) => name.startsWith("npm_") && name !== "npm_config_registry" && !(name in env))
    .flatMap((name) => ["-u", name]);
  const launch = (...command: string[]) =>
    new Launched(["env", ...unset, ...command], { env, cwd: dir }).finish();
  const again = async () => {
    const { code, stderr } = await launch("npm", "install", "--global", ...args);
    expect(code, stderr).toBe(0);
  };
  await again();
  return {
    again,
    folder: join(prefix, "lib/node_modules/barista"),
    barista: (...words: string[]) => launch(join(prefix, "bin/barista"), ...words),
  };
}

/** The demo needs SQLite, koffi on both sides of the sandbox, and each bundled program. */
async function expectToWork({ barista }: Awaited<ReturnType<typeof install>>) {
  const { code, stdout, stderr } = await barista("demo");
  expect([code, stderr]).toEqual([0, ""]);
  expect(stdout).toContain("The agent remembered");
}

/** Their libraries and the console's files are built into the package. */
async function expectFrontEndsToWork({ folder }: Awaited<ReturnType<typeof install>>) {
  const cli = join(folder, "dist/cli/main.js");
  const [node, browser] = await Promise.all([
    startNode({ cli, program: NEW_NODE }),
    startBrowser(),
  ]);
  onTestFinished(() => browser.close().then(() => node.close()));
  await cliFor(node.socket).barista("pull", await busyboxImage(), "--as", "tiny");
  const { call } = await modelOver(onStdio(node.socket, ["--image", "tiny"], [NEW_NODE, cli]));
  await call("create_sandbox", { name: "by-a-model" });
  expect(
    await call("run_command", { sandbox: "by-a-model", command: "echo $((6 * 7))" }),
  ).toContain("\n42");
  await see(await browser.open((await node.api.createConsoleLink({})).url), "by-a-model");
  expect(browser.mishaps).toEqual([]);
}

test.each([12, ...(IS_FULL ? [11] : [])])(
  "npm %i installs the tarball, docs and all",
  async (npm) => {
    const installed = await install(npm, [tarball]);
    await expectToWork(installed);
    await expectFrontEndsToWork(installed);
    for (const folder of ["docs", "examples"]) {
      expect(await readdir(join(installed.folder, folder))).toEqual(
        await readdir(join(CHECKOUT, folder)),
      );
    }
  },
);

// npm 12 uses git only where it is allowed to.
test.each([
  [11, []],
  [12, ["--allow-git=root"]],
])("npm %i installs from a git URL", async (npm, flags) => {
  const installed = await install(npm, [...flags, `git+file://${repository}`]);
  // This loads SQLite and koffi, and changes nothing on a host that is set up.
  expect(await installed.barista("setup", "--from-distribution")).toMatchObject({ code: 0 });
  if (!IS_FULL) return;
  // An upgrade installs over the package that is there.
  await run("sh", ["-c", `${COMMIT} --allow-empty`], { cwd: repository });
  await installed.again();
  await expectToWork(installed);
});

test("an install that lacks SQLite names the fix", async () => {
  const { folder, barista } = await install(11, [tarball], process.execPath);
  // On Node.js 20, the lack of a compiler has done this already.
  await remove(join(folder, "node_modules/better-sqlite3-13"));
  const { code, stderr } = await barista("setup", "--from-distribution");
  expect(code).not.toBe(0);
  expect(stderr).toContain("apt-get install python3 make g++");
});
