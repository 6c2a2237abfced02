// Runs the snippets of the README and of the manual's first steps as they are written, on a host of
// their own: it has the default socket and data directory, and a local registry for Docker Hub.
import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { dirname, join } from "node:path";
import { afterAll, expect, test } from "vitest";
import { remove } from "../../src/host/files.js";
import { KERNEL_DIR } from "../../src/runtimes/microvm/installation.js";
import { Barista, InstanceState } from "../../src/sdk/index.js";
import { Launched } from "../cli/cli.js";
import { enterOwnNamespaces, host } from "../network/support.js";
import { pythonImage } from "../support/images.js";
import { makeNodeDir } from "../support/node.js";
import { startRegistry } from "../support/registry.js";
import { read, snippetsOf, stepsOf } from "./pages.js";
import { CHECKOUT, checkTypes, outputOf, userAt } from "./user.js";

/** These lines need the internet, or would change the machine. Each has what comes nearest to it. */
const COVERED_ELSEWHERE = {
  "sudo scripts/demo": "test/cli/demo.test.ts runs its last step, and CI shares those before it.",
  "sudo scripts/test": "CI runs it.",
  "sudo npm pack": "test/package/install.test.ts has npm build and pack a clone.",
  "sudo npm install --global ./barista-*.tgz": "test/package/install.test.ts installs a tarball.",
  "sudo barista setup": "CI runs it with --from-distribution, and test/setup has the download.",
};

/** Stands in for the reader's agent. It answers the first request. */
const AGENT = `#!/usr/bin/python
import json, sys
request = json.loads(sys.stdin.readline())
result = {"protocolVersion": 1, "agentInfo": {"name": " ".join(sys.argv[1:]), "version": "1"}}
print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}))`;

const unrun = snippetsOf("README.md");

/** Takes the first of the snippets to have this text. The default is those left of the README. */
function snippetWith(text: string, snippets = unrun) {
  const at = snippets.findIndex((code) => code.includes(text));
  if (at < 0) throw new Error(`The page has no snippet with "${text}".`);
  return snippets.splice(at, 1)[0];
}

enterOwnNamespaces();
const dir = await makeNodeDir();
// The README's setup installs nothing for microVMs, so their kernel is hidden.
host(`cd ${dir}; mkdir -p lib /run/barista; mv data lib/barista; mount --bind lib /var/lib
  mount -t tmpfs own /run/barista; mount -t tmpfs none ${KERNEL_DIR}
  echo nameserver 127.0.0.1 >resolv.conf; mount --bind resolv.conf /etc/resolv.conf`);
const env = { ...(await userAt(dir)), DOCKER_HOST: `unix://${dir}/no-docker.sock` };
const shell = (code: string) => outputOf(["bash", "-ec", code], env);

const registry = await startRegistry();
await registry.push(await pythonImage(), "library/python:3.12");
mkdirSync(join(dir, ".config/containers"), { recursive: true });
writeFileSync(
  join(dir, ".config/containers/registries.conf"),
  `[[registry]]\nprefix = "docker.io"\nlocation = "${registry.address}"\ninsecure = true\n`,
);

const barista = new Barista({ node: "/run/barista/node.sock" });
const serveCommand = snippetWith("barista serve");
const serve = new Launched(["bash", "-c", `exec ${serveCommand}`], { env });
afterAll(async () => {
  for (const { spec } of await barista.list().catch(() => [])) {
    await (await barista.connect(spec.instanceId)).destroy();
  }
  barista.close();
  serve.child.kill();
  await Promise.all([serve.outcome, registry.stop()]);
  await remove(dir);
});

test("the node starts, with a gateway", async () => {
  expect(await serve.printed(/LISTENING (.*)\n/)).toBe("/run/barista/node.sock");
  expect(await serve.printed(/GATEWAY (.*)\n/)).toBe("127.0.0.1:8080");
});

test("a server is run and paused, and a request wakes it", async () => {
  expect(await shell(snippetWith("barista run"))).toMatch(/^\w{26}\n42\n.*Directory listing for/s);
  const { state } = await (await barista.connect("box")).get();
  expect(InstanceState[state]).toBe("RUNNING");
  expect(serve.stderr).toContain('"state":"PAUSED"');
});

test("the SDK's example fits in ten lines, compiles and runs", async () => {
  const code = snippetWith('"barista/sdk"', snippetsOf("docs/sdk.md"));
  expect(code.trim().split("\n").length).toBeLessThanOrEqual(10);
  mkdirSync(join(dir, "node_modules"));
  symlinkSync(CHECKOUT, join(dir, "node_modules/barista"));
  const program = join(dir, "first.mts");
  writeFileSync(program, code);
  await checkTypes([program]);
  expect((await shell(`npx tsx ${program}`)).trim()).toBe("42");
});

test("an editor reaches an agent in the instance", async () => {
  const command = snippetWith("barista acp", snippetsOf("docs/guides/acp.md"));
  const { files } = await barista.connect("box");
  await files.mkdir("/work");
  await files.writeFile("/usr/bin/my-agent", AGENT, { mode: 0o755 });
  const request = { jsonrpc: "2.0", id: 1, method: "initialize", params: { protocolVersion: 1 } };
  const editor = new Launched(["bash", "-ec", command], { env });
  editor.child.stdin.write(`${JSON.stringify(request)}\n`);
  const reply = JSON.parse(await editor.printed(/.*\n/));
  expect(reply).toMatchObject({ id: 1, result: { agentInfo: { name: "--acp" } } });
  expect((await editor.finish()).code).toBe(0);
});

test("three variables aim E2B's package at the node", async () => {
  const code = snippetWith("E2B_API_URL", snippetsOf("docs/guides/e2b.md"));
  expect(code.match(/E2B_\w+=/g)).toHaveLength(3);
  expect(await shell(code)).toContain("Hello from a sandbox that has slept");
});

/** Runs the steps in a new folder. A page shows neither ids nor digests. */
async function walk(name: string, steps: ReturnType<typeof stepsOf>) {
  const folder = join(dir, name);
  mkdirSync(folder);
  for (const { code, shown } of steps) {
    const printed = await shell(
      `cd ${folder}\n${code.replaceAll("registry.example.com", registry.address)}`,
    );
    expect(printed.replace(/^(\w{26}|sha256:\w{64})\n/gm, ""), code).toBe(shown);
  }
  return folder;
}

test.each(["builds", "volumes", "growing", "connecting", "backup"])(
  "each step of the guide to %s prints what the page shows",
  async (name) => {
    const steps = stepsOf(`docs/guides/${name}.md`);
    expect(steps.length).toBeGreaterThan(2);
    await walk(name, steps);
  },
);

test("each step of the getting-started walk prints what the page shows", async () => {
  const [first, ...steps] = stepsOf("docs/getting-started.md");
  expect(first.code).toBe(serveCommand);
  const folder = await walk("walk", steps);
  expect(readFileSync(join(folder, "result/main.py"), "utf8")).toBe("print(6 * 7)\n");
  expect((await barista.list()).map(({ policy }) => policy.name)).toEqual(["box"]);
  expect(await barista.templates()).toEqual([]);
});

test("every other line is covered elsewhere", () => {
  const lines = unrun.flatMap((code) => code.trim().split("\n"));
  expect(lines.map((line) => line.replace(/ +#.*/, ""))).toEqual(Object.keys(COVERED_ELSEWHERE));
});

test("every docs page and every example is linked, and nothing that is missing", () => {
  const linksOf = (page: string) =>
    [...read(page).matchAll(/\]\((?!https?:)([^)#]+)/g)].map(([, to]) => join(dirname(page), to));
  const inside = (folder: string) =>
    readdirSync(join(CHECKOUT, folder), { recursive: true }).map((it) => `${folder}/${it}`);
  const pages = inside("docs").filter((path) => path.endsWith(".md"));
  const listed = ["README.md", "docs/README.md"].flatMap(linksOf);
  expect([...pages, ...inside("examples")].filter((path) => !listed.includes(path))).toEqual([]);
  const linked = ["README.md", ...pages].flatMap(linksOf);
  expect(linked.filter((path) => !existsSync(join(CHECKOUT, path)))).toEqual([]);
});
