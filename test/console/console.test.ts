// The tests go on from one another, as a day's work does.
import { readFile } from "node:fs/promises";
import { request } from "node:http";
import type { Page } from "playwright-core";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { cliFor } from "../cli/cli.js";
import { eventually } from "../support/driver.js";
import { busyboxImage } from "../support/images.js";
import { startNode } from "../support/node.js";
import { freePort } from "../support/s3.js";
import { answer, follow, inspect, press, see, startBrowser } from "./browser.js";

const HOSTILE = "<img src=x onerror=alert(1)>";

const [node, browser] = await Promise.all([
  startNode({ gateway: true, args: ["--console", `127.0.0.1:${freePort()}`] }),
  startBrowser(),
]);
const { barista } = cliFor(node.socket);
let link: string;
let page: Page;

beforeAll(async () => {
  link = await barista("console");
  page = await browser.open(link);
});
afterEach(async ({ task }) => {
  if (task.result.state === "fail") console.log(await page.locator("body").innerText());
  expect(browser.mishaps.splice(0)).toEqual([]);
});
afterAll(() => browser.close().then(() => node.close()));

const untilState = (state: string) => page.locator(`.page-head .badge.${state}`).waitFor();
const stateOf = async (name: string) => InstanceState[(await node.get(name)).state];

const authorizationOf = async (it: Page) =>
  `Bearer ${await it.evaluate("JSON.parse(localStorage.session).token")}`;

/** Makes a call as the page would, but for these headers. */
function statusOf(changes: object, method = "barista.node.v1alpha1.NodeAgent/ListInstances") {
  const { origin, host } = new URL(link);
  const headers = { host, origin, "content-type": "application/json", ...changes };
  const url = `${origin}/${method}`;
  return new Promise((resolve) =>
    request(url, { method: "POST", headers }, (it) => resolve(it.resume().statusCode)).end("{}"),
  );
}

test("a link signs in once, and an empty node shows how to start the first instance", async () => {
  await see(page, "No instances yet");
  expect(page.url()).not.toContain("link=");
  await inspect(page, "empty");
  const second = await browser.open(link);
  await see(second, "used up or expired");
  await inspect(second, "sign-in");
  await second.close();

  await barista("pull", await busyboxImage(), "--as", "busybox");
  await press(page, "New instance");
  await page.getByLabel("Image").fill("busybox");
  await page.getByLabel("Pause when idle for").fill("soon");
  await page.keyboard.press("Enter");
  await see(page, '"soon" is not a duration');
  await inspect(page, "new-instance");
  const site = `mkdir /www; echo '<title>guest</title>' >/www/index.html; echo '${HOSTILE}'; httpd -f -p 8000 -h /www`;
  await answer(page, {
    Name: "agent",
    Command: site,
    "Memory in MiB": "256",
    "Pause when idle for": "1h30m",
    "Ports to publish": "8000",
  });
  await untilState("running");
  expect((await node.get("agent")).policy.ttlSeconds).toBe(5400n);
  await page.locator(".chart polygon").nth(1).waitFor({ state: "attached" });
  await inspect(page, "overview");
});

test("a terminal comes back with its scrollback after a pause and after a reload", async () => {
  await follow(page, "Terminal");
  await press(page, "Open a terminal");
  const type = (line: string) => page.locator(".xterm textarea").pressSequentially(`${line}\n`);
  await type("n=6; echo first $((n * 7))");
  await see(page, "first 42");
  await press(page, "Pause");
  await see(page, "Type to wake it");
  await type("echo second $((n * 8))");
  await see(page, "second 48");

  await type(
    "printf '\\033[?9;1006h'; read -rn30 -dM c; printf '\\033[?9l'; echo mouse $((n * 9))",
  );
  await page.locator(".xterm.enable-mouse-events").waitFor();
  await page.goto("/instances/agent/terminal");
  await see(page, "second 48");
  await see(page, "first 42");
  await page.locator(".xterm.enable-mouse-events").click();
  await see(page, "mouse 54");
  await inspect(page, "terminal");
  await follow(page, "Commands");
  await see(page, "exec sh");
  await inspect(page, "commands");
  await follow(page, "Timeline");
  await see(page, /Woke from disk in \d/);
  await see(page, /Fell asleep in \d/);
  await inspect(page, "timeline");
});

test("a hostile guest's names, output and files stay text, and its page cannot reach the console", async () => {
  await node.sh(
    "agent",
    `cd /www; echo '<script>alert(2)</script>' >'${HOSTILE}.html'; printf '\\357\\273\\277a\\r\\nb\\r\\n' >saved.txt`,
  );
  await follow(page, "Logs");
  await see(page, HOSTILE);
  await inspect(page, "logs");
  await follow(page, "Files");
  await follow(page, "www/");
  await see(page, `${HOSTILE}.html`);
  await inspect(page, "files");
  const [download] = await Promise.all([
    page.waitForEvent("download"),
    press(page, `Download ${HOSTILE}.html`),
  ]);
  expect(await readFile(await download.path(), "utf8")).toBe("<script>alert(2)</script>\n");
  expect((await fetch(download.url())).status).toBe(404);

  await page
    .locator("[type=file]")
    .setInputFiles({ name: "up #1.bin", mimeType: "text/html", buffer: Buffer.alloc(3 << 20, 1) });
  await see(page, "Uploaded 1 file");
  expect(await node.sh("agent", "wc -c <'/www/up #1.bin'")).toBe(`${3 << 20}`);
  await follow(page, "saved.txt");
  await page.getByLabel("Content").press("Control+End");
  await page.keyboard.type("c\n");
  await inspect(page, "editor");
  await press(page, "Save");
  await see(page, /^Saved\.$/);
  expect(await node.sh("agent", "xxd -p /www/saved.txt")).toBe("efbbbf610d0a620d0a630d0a");

  await follow(page, "Overview");
  const [guest] = await Promise.all([
    page.waitForEvent("popup"),
    page.getByRole("link", { name: "8000-agent" }).click(),
  ]);
  await guest.waitForFunction(() => document.title === "guest");
  const reached = await guest.evaluate(async (origin) => {
    const read = await fetch(origin).then(
      () => true,
      () => false,
    );
    return { read, opener: window.opener, stored: localStorage.length };
  }, new URL(link).origin);
  expect(reached).toEqual({ read: false, opener: null, stored: 0 });
  await guest.close();
});

test("a request from another origin, under another name or without a session is refused", async () => {
  const authorization = await authorizationOf(page);
  const changes = [
    {},
    { origin: `http://8000-agent.localhost:${node.gateway.split(":")[1]}` },
    { host: "rebound.test", origin: "http://rebound.test" },
    { host: "rebound.test" },
    { authorization: `${authorization}x` },
  ];
  expect(await Promise.all(changes.map((it) => statusOf({ authorization, ...it })))).toEqual([
    200, 403, 403, 403, 401,
  ]);
});

test("the page's policy lets it load and reach nothing but the console's own origin", async () => {
  const policy = (await fetch(new URL(link).origin)).headers.get("content-security-policy");
  expect(policy.split("; ")).toEqual(
    expect.arrayContaining([
      "default-src 'none'",
      "script-src 'self'",
      "connect-src 'self'",
      "frame-ancestors 'none'",
    ]),
  );
});

test("a view says that it is loading, and the keyboard alone opens and leaves a dialog", async () => {
  const held = [];
  await page.route("**/ListVolumes", (route) => void held.push(route), { times: 1 });
  await follow(page, "Volumes");
  await page.locator(".loading").waitFor();
  await (await eventually(() => held[0])).continue();
  await see(page, "There are no volumes yet");

  const focused = () => page.evaluate(() => document.activeElement.textContent);
  for (let tabs = 0; tabs < 30 && (await focused()) !== "New volume"; tabs++)
    await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await page.locator("dialog input:focus").waitFor();
  await page.keyboard.press("Escape");
  await page.getByRole("dialog").waitFor({ state: "detached" });
  expect(await focused()).toBe("New volume");
  await page.goto("/instances/agent");
});

test("snapshots and forks are a tree, in which to roll back and to fork", async () => {
  await press(page, "Snapshot");
  await answer(page, { Name: "before" });
  await node.sh("agent", "touch /later");
  await follow(page, "Snapshots");
  await press(page, "Roll back to before");
  await answer(page);
  expect(await node.sh("agent", "ls /")).not.toContain("later");
  await press(page, "Fork before");
  await answer(page, { Name: "try" });
  await page.getByRole("heading", { name: "try" }).waitFor();
  await follow(page, "Snapshots");
  await page
    .locator("li:has(> .snapshot:has-text('before')) li")
    .getByRole("link", { name: "try" })
    .waitFor();
  await inspect(page, "tree");
});

test("an instance's page has the other verbs, and says why it stopped", async () => {
  await press(page, "Fork");
  await answer(page, { Name: "spare" });
  await page.getByRole("heading", { name: "spare" }).waitFor();
  await press(page, "Settings");
  await answer(page, { "Time to live when idle": "2h" });
  await press(page, "Schedule");
  await answer(page, { "Wake in": "1h", "Keep awake for": "10m" });
  expect(await node.get("spare")).toMatchObject({
    policy: { ttlSeconds: 7200n },
    wakeAt: expect.anything(),
    leases: [{ name: "console" }],
  });
  await press(page, "Pause");
  await press(page, "Resume");
  await untilState("running");
  await press(page, "Stop");
  await answer(page);
  await see(page, "Why it stopped");
  await inspect(page, "stopped");
  await press(page, "Commit");
  await answer(page, { Image: "committed" });
  expect(await barista("images")).toContain("committed");

  const [download] = await Promise.all([page.waitForEvent("download"), press(page, "Export")]);
  await barista("import", await download.path(), "--name", "copy");
  expect(await stateOf("copy")).toBe("STOPPED");
  await eventually(async () => (await node.api.listCapsules({})).capsules.length === 0);
  await press(page, "Start");
  await untilState("running");
  await follow(page, "Instances");
  await page.getByLabel("State").selectOption("stopped");
  await see(page, "1 instance");
  await barista("destroy", "spare", "copy");
});

test("an edit that is not saved outlasts the end of a session", async () => {
  await page.goto("/instances/agent/files?path=/www");
  await follow(page, "index.html");
  await page.getByLabel("Content").fill("not lost");
  const headers = { authorization: await authorizationOf(page) };
  expect(await statusOf(headers, "barista.console.v1.Console/SignOut")).toBe(200);
  await page.getByRole("heading", { name: "Sign in" }).waitFor();
  await page.evaluate((hash) => location.assign(hash), new URL(await barista("console")).hash);
  expect(await page.getByLabel("Content").inputValue()).toBe("not lost");
  await press(page, "Discard");
  await answer(page);
  expect(await page.getByLabel("Content").inputValue()).toContain("guest");
});

test("looking at a session neither keeps it awake nor wakes it", async () => {
  await page.goto("/instances/agent/terminal");
  await see(page, "first 42");
  await node.update("agent", { wakeOnUse: true, ttlSeconds: 3600n });
  const { ttlDeadline } = await node.get("agent");
  await page.goto("/instances/agent/files?path=/www");
  await follow(page, "index.html");
  await page.getByLabel("Content").waitFor();
  await follow(page, "Commands");
  await see(page, "exec sh");
  await follow(page, "Terminal");
  await see(page, "first 42");
  expect((await node.get("agent")).ttlDeadline).toEqual(ttlDeadline);
  // The terminal would answer each of these questions.
  await page
    .locator(".xterm textarea")
    .pressSequentially("while printf '\\033[casked\\n'; do sleep 0.3; done\n");
  await see(page, /^asked/);
  await page.reload();
  await node.update("agent", { ttlSeconds: 2n });
  await untilState("paused");

  for (const tab of ["Commands", "Files", "Terminal"]) {
    await follow(page, tab);
    await see(page, "does not wake it");
  }
  await inspect(page, "asleep");
  await follow(page, "Logs");
  await see(page, HOSTILE);
  await follow(page, "Timeline");
  await see(page, "Cause: the TTL");
  expect(await stateOf("agent")).toBe("PAUSED");
});

test("the node's views make and remove what they show", async () => {
  const make = async (
    view: string,
    button: string,
    values: Record<string, string>,
    shown: string,
  ) => {
    await follow(page, view);
    await press(page, button);
    await answer(page, values);
    await page.getByRole("cell", { name: shown, exact: true }).waitFor();
    await inspect(page, view.toLowerCase());
  };
  await make(
    "Templates",
    "New template",
    { Name: "warm", "Instance or snapshot": "agent/before" },
    "warm",
  );
  await make(
    "Images",
    "Build",
    { Name: "built", Dockerfile: "FROM busybox\nENV A=b" },
    "docker.io/library/built:latest",
  );
  await make(
    "Secrets",
    "Set a secret",
    { Name: "MODEL_KEY", Value: "hidden", "Hosts that may get it": "api.test" },
    "MODEL_KEY",
  );
  await make("Keys", "New key", { Name: "ci", "Expires after": "30d" }, "ci");
  await make("Volumes", "New volume", { Name: "cache", "Size in MiB": "64" }, "cache");
  await press(page, "Delete the volume cache");
  await see(page, "All of its files are deleted");
  await answer(page);
  await see(page, "There are no volumes yet");
  await follow(page, "Usage");
  await see(page, "GiB-hours");
  await inspect(page, "usage");
  await follow(page, "Node");
  await page.locator(".figure", { hasText: "saved by sleeping" }).getByText("256.0 MiB").waitFor();
  await inspect(page, "node");

  await barista("update", "try", "--allow-domain", "api.test");
  await node.sh("try", "nslookup closed.test || true");
  await page.goto("/instances/try/connections");
  await page
    .getByRole("row", { name: /closed.test.*refused/ })
    .first()
    .waitFor();
  await inspect(page, "connections");
  await page.goto("/instances/missing");
  await see(page, "no instance");
  await inspect(page, "error");
});

test("a key signs in to its own project alone, until it is revoked", async () => {
  const key = await barista("key", "create", "viewer", "--project", "red", "--read-only");
  const theirs = await browser.open(new URL("/instances/agent", link).href);
  await theirs.getByLabel("Key").fill(` ${key} `);
  await theirs.keyboard.press("Enter");
  await see(theirs, "no instance");
  await follow(theirs, "Instances");
  await see(theirs, "No instances yet");
  expect(await theirs.getByRole("button", { name: "New instance" }).count()).toBe(0);
  await page.evaluate((it) => location.assign(`#link=${it}`), key);
  await see(page, "Sign in to the project red?");
  await page.keyboard.press("Escape");
  await barista("key", "rm", "viewer", "--project", "red");
  await theirs.getByRole("heading", { name: "Sign in" }).waitFor();
  await theirs.close();
});

test("the list is live, a restart of the node ends the session, and a verb acts on what a search has selected", async () => {
  await follow(page, "Instances");
  await barista("create", "--name", "spare", "busybox", "--", "true");
  await see(page, "3 instances");
  await inspect(page, "list");
  await node.kill();
  await see(page, "The connection to the node is lost");
  await inspect(page, "lost");
  await node.launch();
  await page.getByRole("heading", { name: "Sign in" }).waitFor();
  await page.goto(await barista("console"));

  await page.getByLabel("Select all").check();
  await page.getByLabel("Search").fill("AGENT");
  await see(page, "1 selected");
  await page.reload();
  await see(page, "1 instance");
  await page.getByLabel("Search").fill("");
  await page.getByLabel("Select all").check();
  await press(page, "Destroy");
  await see(page, /spare, try, agent, and 2 snapshots \(before\)/);
  await inspect(page, "destroy");
  await page.keyboard.press("Escape");
  expect(await stateOf("agent")).toBe("PAUSED");
  await press(page, "Destroy");
  await answer(page);
  await see(page, "No instances yet");
  await eventually(async () => (await barista("ls")).split("\n").length === 1);
  const authorization = await authorizationOf(page);
  await press(page, "Sign out");
  await page.getByRole("heading", { name: "Sign in" }).waitFor();
  expect(await statusOf({ authorization })).toBe(401);
});
