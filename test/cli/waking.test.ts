import { once } from "node:events";
import { get } from "node:http";
import { afterEach, expect, test } from "vitest";
import { InstanceState } from "../../src/sdk/index.js";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { cliFor } from "./cli.js";

const node = await nodeForFile({ gateway: true });
const image = await busyboxImage();
const { attempt, barista, json } = cliFor(node.socket);

afterEach(() => node.destroyAll());

/** Not every resolver knows that the names under `localhost` are loopback. */
async function statusOf(url: string, headers = {}) {
  const { host, port } = new URL(url);
  const request = get({ host: "127.0.0.1", port, path: "/passwd", headers: { host, ...headers } });
  const [response] = await once(request, "response");
  return response.resume().statusCode;
}

async function portsOf(...args: string[]) {
  const [{ ports }] = await json(...args);
  return ports.map(({ port, access }) => `${port} ${access.replace("PORT_ACCESS_", "")}`);
}

test("a published port has an address, and update changes only the ports that it names", async () => {
  const ports = ["-p", " 80/TCP", "--public", "81", "--private", "82"];
  const server = ["--ready-cmd", "wget -qO- 127.0.0.1/passwd", image, "httpd", "-f", "-h", "/etc"];
  await barista("run", "--name", "web", "--mem-mib", "128", ...ports, ...server);
  expect(await barista("get", "web")).toMatch(/^ports +80, 81 \(public\), 82 \(private\)$/m);
  const url = await barista("url", "web", "80");
  expect(url).toMatch(/^http:\/\/80-web\.localhost:\d+$/);
  expect(await statusOf(url)).toBe(200);

  expect(
    await portsOf("update", "web", "--private", "80", "--unpublish", "82", "-p", "90"),
  ).toEqual(["80 PRIVATE", "81 PUBLIC", "90 UNSPECIFIED"]);
  expect(await statusOf(url)).toBe(401);
  const token = await barista("url", "web", "80", "--token");
  expect(await statusOf(url, { "barista-token": token })).toBe(200);
  const unpublished = await attempt("url", "web", "82");
  expect(unpublished).toMatchObject({ code: 1, stderr: expect.stringContaining("-p 82") });

  const fork = await barista("fork", "web", "--private", "81", "--unpublish", "90");
  expect(await portsOf("get", fork)).toEqual(["80 PRIVATE", "81 PRIVATE"]);
  const bare = await barista("fork", "web", "--unpublish", "all", "-p", "80");
  expect(await portsOf("get", bare)).toEqual(["80 UNSPECIFIED"]);
  expect(await portsOf("update", "web", "--unpublish", "all")).toEqual([]);
});

test("a use and a lease wake an instance, and get shows its alarm and its leases", async () => {
  const flags = ["--wake-on-use", "--idle-action", "Stop", "--mem-mib", "128"];
  const id = await barista("run", ...flags, image);
  await node.pause(id);
  expect(await barista("exec", id, "echo", "awake")).toBe("awake");
  expect(await attempt("resume", id)).toMatchObject({ code: 0, stderr: "resume: nothing to do\n" });
  expect(await attempt("--strict", "resume", id)).toMatchObject({
    code: 6,
    stderr: expect.stringContaining("it is RUNNING"),
  });

  await node.pause(id);
  await barista("wake-at", id, "2099-01-31 18:00+01:00");
  await barista("keep-awake", id, "1h 30m", "--lease", "build", "--wake");
  const shown = await barista("get", id);
  for (const line of [
    /^state +RUNNING$/m,
    /^when idle +STOP$/m,
    /^wakes on use +yes$/m,
    /^wakes at +2099-01-31T17:00:00/m,
    /^kept awake +by build until 2/m,
  ]) {
    expect(shown).toMatch(line);
  }
  expect(await json("wake-at", id, "--clear")).toMatchObject([{ wake_at: null }]);
  const released = await json("keep-awake", id, "--release", "--lease", "build");
  expect(released).toMatchObject([{ leases: [], idle_action: "TTL_ACTION_STOP" }]);
  expect(await json("update", id, "--no-wake-on-use")).toMatchObject([{ wake_on_use: false }]);
});

test("polling ps neither keeps an instance awake nor wakes it", async () => {
  const id = await barista("run", "--ttl", "3s", "--wake-on-use", "--mem-mib", "128", image);
  await eventually(async () => (await attempt("ps", id)).code !== 0);
  await node.untilState(id, InstanceState.PAUSED);
  expect((await attempt("ps", id)).stderr).toContain("it is PAUSED");
});

test.each([
  ["run -p 8080:80 app", "barista url INSTANCE 80"],
  ["run -p 53/udp app", "only TCP"],
  ["run -p 0 app", "from 1 to 65535"],
  ["update box --public 80 --private 80", "Port 80 is given to options that disagree"],
  ["wake-at box", "or --clear"],
  ["wake-at box 2099-01-31T18:00", "Add the time zone"],
  ["keep-awake box", "or --release"],
  ["acp box --", "Give the agent"],
])("barista %s is a wrong command line", async (line, advice) => {
  const { code, stderr } = await attempt(...line.split(" "));
  expect([code, stderr]).toEqual([2, expect.stringContaining(advice)]);
});
