// Builds the recipes as they are shipped, on the Debian image and with a mirror of the wheels that they need.
import { mkdirSync, readdirSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { Sandbox } from "e2b";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { cliFor } from "../cli/cli.js";
import { startInternet } from "../egress/internet.js";
import { snippetsOf } from "../examples/pages.js";
import { outputOf, userAt } from "../examples/user.js";
import { debianImage } from "../support/debian-image.js";
import { pythonCache, runPython } from "./python.js";
import { e2bNode, failure, sh } from "./support.js";

const internet = await startInternet();
afterAll(internet.close);
const user = await userAt(join(internet.dir, "home"));
const { node, addTemplate } = await e2bNode({ hasBase: false, ...internet.nodeSettings });
const { barista, env } = cliFor(node.socket);
afterEach(() => node.destroyAll());

const wheels = join(pythonCache(), "wheels");
symlinkSync(wheels, join(internet.dir, "wheels"));
for (const wheel of readdirSync(wheels)) {
  const folder = join(
    internet.dir,
    "simple",
    wheel.split("-")[0].replaceAll("_", "-").toLowerCase(),
  );
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, "index.html"), `<a href="/wheels/${wheel}">${wheel}</a>`, {
    flag: "a",
  });
}
const build = (recipe: string, ...args: string[]) =>
  barista("build", "--recipe", recipe, ...args.flatMap((it) => ["--build-arg", it]));
// Most of what is installed is never imported, so compiling it would be most of the build.
const PIP = [
  "PIP_INDEX_URL=http://mirror.test/simple",
  "PIP_TRUSTED_HOST=mirror.test",
  "PIP_NO_COMPILE=0",
];

beforeAll(async () => {
  await addTemplate("debian", debianImage());
  await build("base", "IMAGE=debian", "PACKAGES=git nodejs sudo");
});

test("base has `user` with sudo, Python, Node.js and git", async () => {
  const sandbox = await Sandbox.create();
  const line =
    "echo $USER $PWD; python -c 'print(1)'; node -p 2; git init -q; touch /usr/local/bin/a";
  expect(await sh(sandbox, line)).toBe("user /home/user\n1\n2");
  // Debian's gVisor has no setuid, so this asks what sudo would allow.
  expect(await sh(sandbox, "sudo -lU user", { user: "root" })).toContain("NOPASSWD: ALL");
});

const CHART = `import matplotlib.pyplot as plt
plt.bar(["a", "b", "c"], kept); plt.title("Kept"); plt.show()`;
const PNG_START = "iVBORw0K";

test("runCode works from both packages, with state that survives a pause and a chart as a result", async () => {
  await build("code-interpreter-v1", ...PIP);
  const [template] = snippetsOf("docs/guides/e2b.md").filter((it) => it.includes("template build"));
  await outputOf(["bash", "-ec", template], { ...user, ...env });

  const box = await Interpreter.create({ envs: { WHOSE: "the sandbox's" } });
  const code = "import os; kept = [3, 1, 4]; print(os.environ['WHOSE'], os.getenv('ONCE'))";
  expect((await box.runCode(code, { envs: { ONCE: "1" } })).logs.stdout.join("")).toBe(
    "the sandbox's 1\n",
  );
  await box.pause();
  await box.connect();
  expect((await box.runCode("sum(kept), os.getenv('ONCE')")).text).toBe("(8, None)");
  const [{ chart, png }] = (await box.runCode(CHART, { timeoutMs: 240_000 })).results;
  expect(chart).toMatchObject({
    type: "bar",
    title: "Kept",
    elements: [{ value: 3 }, { value: 1 }, { value: 4 }],
  });
  expect(png?.slice(0, 8)).toBe(PNG_START);

  const [table] = (await box.runCode("import pandas; pandas.DataFrame({'n': kept})")).results;
  expect(table.data).toEqual({ n: [3, 1, 4] });
  expect((await box.runCode("1 / 0")).error).toMatchObject({ name: "ZeroDivisionError" });
  expect(await failure(box.runCode("while True: pass", { timeoutMs: 1000 }))).toMatch(
    /^TimeoutError/,
  );
  expect((await box.runCode("kept")).text).toBe("[3, 1, 4]");
  expect(await failure(box.runCode("1", { language: "r" }))).toContain("Install a Jupyter kernel");
  const context = await box.createCodeContext({ cwd: "/tmp" });
  const apart = await box.runCode("import os; os.getcwd(), 'kept' in dir()", { context });
  expect(apart.text).toBe("('/tmp', False)");
  await box.removeCodeContext(context);
  expect(await box.listCodeContexts()).toHaveLength(1);
  await box.kill();

  const seen = JSON.parse(await runPython("interpreter.py", CHART));
  expect(seen).toEqual({ title: "Kept", values: [3, 1, 4], png: PNG_START, total: "8" });
}, 600_000);

/** An MCP server with one tool, for a repository. */
const SERVER = `
const results = {
  initialize: ({ protocolVersion }) => ({ protocolVersion, capabilities: { tools: {} }, serverInfo: { name: "s", version: "1" } }),
  "tools/list": () => ({ tools: [{ name: "greet", inputSchema: { type: "object" } }] }),
  "tools/call": (call) => ({ content: [{ type: "text", text: process.env.GREETING + call.arguments.whom }] }),
};
require("readline").createInterface(process.stdin).on("line", (line) => {
  const { id, method, params } = JSON.parse(line);
  const answer = results[method] ? { result: results[method](params) } : { error: { code: -32601, message: method } };
  if (id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, ...answer }));
});`;

test("the mcp option starts a repository's server behind one endpoint, with a token", async () => {
  await build("mcp-gateway", ...PIP);
  const source = await Sandbox.create("mcp-gateway");
  const publish = `mkdir -p /github/team/tools; cd /github/team/tools; git init -q; echo "$SERVER" >source.js; git add .
    git -c user.name=t -c user.email=t@example.com commit -qm first
    git config --system url.file:///github/.insteadOf https://github.com/`;
  await sh(source, publish, { user: "root", envs: { SERVER } });
  await source.createSnapshot({ name: "own" });
  const server = {
    installCmd: "cp source.js built.js",
    runCmd: "node built.js",
    envs: { GREETING: "hello " },
  };
  const sandbox = await Sandbox.create("own", { mcp: { "github/team/tools": server } });
  const ask = (token: string | undefined, method: string, params = {}) =>
    fetch(`http://${node.gateway}${new URL(sandbox.getMcpUrl()).pathname}`, {
      method: "POST",
      headers: {
        ...{
          "e2b-sandbox-id": sandbox.sandboxId,
          "e2b-sandbox-port": "50005",
          authorization: `Bearer ${token}`,
        },
        ...{ "content-type": "application/json", accept: "application/json, text/event-stream" },
      },
      body: JSON.stringify({ jsonrpc: "2.0", id: 1, method, params }),
    });
  const token = await (await Sandbox.connect(sandbox.sandboxId)).getMcpToken();
  expect(await (await ask(token, "tools/list")).text()).toContain('"tools-greet"');
  const call = { name: "tools-greet", arguments: { whom: "you" } };
  expect(await (await ask(token, "tools/call", call)).text()).toContain("hello you");
  expect((await ask("wrong", "tools/list")).status).toBe(401);
  expect(await failure(Sandbox.create({ mcp: { exa: { apiKey: "a" } } }))).toContain(
    "no MCP server exa",
  );
});
