// Each refusal stands beside a control, which shows that the same attempt works where it is allowed.
import { once } from "node:events";
import { createServer } from "node:http";
import { connect } from "node:net";
import { beforeEach, describe, expect, onTestFinished, test } from "vitest";
import { cliFor } from "../cli/cli.js";
import { eventually } from "../support/driver.js";
import { curlImage } from "../support/images.js";
import { outsideHost } from "../support/outside-host.js";
import { curl, follow, NO_SUCH_NAME, nodeOnInternet, TLS_REFUSED } from "./guests.js";

const { internet, node, run } = await nodeOnInternet();
const { barista, json, attempt } = cliFor(node.socket);
const open = await run();
const box = await run({ allowDomains: ["api.test"] });
const { address } = internet;
const NO_DENIES = { denyDomains: [], denyNets: [] };

beforeEach(async () => {
  internet.addresses = {};
  await box.update({ resetAllowed: true, allowDomains: ["api.test", "*.wide.test"], ...NO_DENIES });
  await open.update({ network: "default", ...NO_DENIES });
});

/** Has curl dial this address, whatever the URL's name. */
const via = (to: string) => `--connect-to ::${to}:`;
const say = async (from: typeof box, line: string) => (await from.exec(line)).stdout.trim();

test("allowed names are reached by HTTP and HTTPS, and no other is", async () => {
  for (const scheme of ["http", "https"]) {
    for (const name of ["api.test", "a.b.wide.test"])
      expect(await curl(box, `${scheme}://${name}`)).toBe(name);
    for (const name of ["other.test", "wide.test", "notwide.test", "sub.api.test"]) {
      expect(await curl(box, `${scheme}://${name}`)).toBe(NO_SUCH_NAME);
      expect(await curl(open, `${scheme}://${name}`)).toBe(name);
    }
  }
  expect(await curl(box, "https://API.Test.")).toMatch(/^api\.test/i);
});

test("an allowed name without a secret keeps its own certificate", async () => {
  expect(await curl(box, "--output /dev/null -w '%{certs}' https://api.test")).toMatch(
    /tests' int/,
  );
});

test("a refused request says why, and `connections` names the missing rule", async () => {
  expect(await curl(box, `${via(address)} https://missing.test`)).toBe(TLS_REFUSED);
  expect(await curl(box, `${via(address)} -w '%{http_code}' http://missing.test`)).toMatch(
    /^Barista: .*--allow-domain missing.test opens it.\n403$/,
  );
  expect(await curl(box, `http://${address}`)).toContain("names no allowed domain");
  await curl(box, "https://missing.test");
  await curl(box, "https://api.test");
  const listed = await barista("connections", box.id);
  expect(listed).toMatch(/refused +dns +missing.test .*--allow-domain missing.test/);
  expect(listed).toMatch(/refused +tls +missing.test:443/);
  expect((await json("connections", box.id)).at(-1)).toMatchObject({ name: "api.test", port: 443 });
  expect((await attempt("connections", open.id)).stderr).toContain("are not recorded");
});

test("a guest that claims an allowed name reaches that name, and not what it dialled", async () => {
  const other = await outsideHost();
  onTestFinished(other.close);
  const ask = `--http0.9 ${via(other.address)} http://api.test`;
  expect(await curl(box, ask)).toBe("api.test");
  // The other host tells its caller's address.
  expect(await curl(open, ask)).toBe(other.gateway);
});

test("a name that points at a private address opens nothing", async () => {
  const inside = await outsideHost("10.99.0");
  onTestFinished(inside.close);
  internet.addresses = { "in.wide.test": inside.address, "lo.wide.test": "127.0.0.1" };
  internet.addresses["host.wide.test"] = inside.gateway;
  const answerOf = (name: string) => curl(box, `${via(address)} http://${name}.wide.test`);
  expect(await answerOf("in")).toContain("is private");
  expect(await answerOf("host")).toContain("the host's own");
  expect(await answerOf("lo")).toContain("is loopback");
  const echo = "(echo hi; sleep 1) | nc in.wide.test 7";
  expect(await say(box, echo)).toBe("");
  await box.update({ allowNets: [inside.address] });
  expect(await say(box, echo)).toBe("hi");
});

test("each request on a plain connection must be for its name", async () => {
  const twice = (second: string) =>
    `http://api.test --next --silent -H 'Host: ${second}' -w '%{http_code}' -o /dev/null http://api.test`;
  expect(await curl(box, twice("api.test"))).toBe("api.test\n200");
  expect(await curl(box, twice("other.test"))).toBe("api.test\n421");
});

test("a lookup of another name never leaves the host, whichever server is asked", async () => {
  for (const server of ["", address]) {
    await box.exec(`nslookup -timeout=1 -retry=1 leak.test ${server}`);
    await open.exec(`nslookup -type=a control${server && "-direct"}.test ${server}`);
  }
  // A question over TCP, for tcp.test.
  const query = String.raw`printf '\0\32\0\1\1\0\0\1\0\0\0\0\0\0\3tcp\4test\0\0\1\0\1'`;
  const overTcp = `(${query}; sleep 1) | nc ${address} 53`;
  await box.exec(overTcp);
  const allowed = query.replace("tcp", "api");
  expect(await say(box, `(${allowed}; sleep 1) | nc 192.0.0.1 53 | wc -c`)).toMatch(/^[1-9]\d/);
  expect(internet.lookups).toEqual(expect.arrayContaining(["control.test", "control-direct.test"]));
  expect(internet.lookups.filter((name) => /leak|tcp/.test(name))).toEqual([]);
  await open.exec(overTcp);
  expect(internet.lookups).toContain("tcp.test");
});

test("QUIC does not pass the proxy by", async () => {
  const send = (word: string) =>
    `echo ${word} >/${word}; curl -m 1 -T /${word} tftp://${address}:443`;
  await box.exec(send("closed"));
  await open.exec(send("control"));
  await eventually(() => internet.datagrams.some((it) => it.includes("control")));
  expect(internet.datagrams.filter((it) => it.includes("closed"))).toEqual([]);
});

test("other protocols reach an allowed name, whichever side speaks first", async () => {
  expect(await say(box, "(echo hi; sleep 1) | nc api.test 7")).toBe("hi");
  const greeting = await follow(box, "nc api.test 25");
  await eventually(() => greeting.printed === "220 hello\n");
});

test("a deny rule closes its names or its range, and leaves the rest open", async () => {
  await barista("update", open.id, "--deny-domain", "*.bad.test");
  expect(await curl(open, "https://a.bad.test")).toBe(NO_SUCH_NAME);
  expect(await curl(open, `${via(address)} https://a.bad.test`)).toBe(TLS_REFUSED);
  expect(await curl(open, "https://good.test")).toBe("good.test");
  await barista("update", open.id, "--remove-rule", "*.bad.test", "--deny-net", address);
  expect(await curl(open, "https://good.test")).toBe("curl 7");
  await box.update({ denyDomains: ["no.wide.test"] });
  expect(await curl(box, "https://no.wide.test")).toBe(NO_SUCH_NAME);
  await box.update({ denyNets: [`${address}/32`] });
  expect(await curl(box, "http://api.test")).toContain("--deny-net");
});

describe("an update", () => {
  async function streamOf(from: typeof box, name: string) {
    const earlier = new Set(internet.streams);
    const client = await follow(from, `curl -sN https://${name}/events`);
    const server = await eventually(() => [...internet.streams].find((it) => !earlier.has(it)));
    return Object.assign(client, { server });
  }

  test("ends the connections that it forbids, and no others", async () => {
    const [kept, cut] = [await streamOf(box, "api.test"), await streamOf(box, "x.wide.test")];
    await barista("update", box.id, "--remove-rule", "*.wide.test");
    expect((await cut.ended).code).toBeGreaterThan(0);
    await eventually(() => !internet.streams.has(cut.server));
    kept.server.end("data: on\n\n");
    expect([(await kept.ended).code, kept.printed]).toEqual([0, "data: on\n\n"]);
  });

  test("that opens the internet ends no connection, and one that closes it ends all", async () => {
    const kept = await streamOf(box, "api.test");
    await box.update({ network: "default" });
    kept.server.write("data: on\n\n");
    await eventually(() => kept.printed === "data: on\n\n");
    await box.update({ allowDomains: ["api.test"] });
    await barista("update", box.id, "--network", "none");
    expect((await kept.ended).code).toBeGreaterThan(0);
    expect(await curl(box, "https://api.test")).toBe(NO_SUCH_NAME);
  });

  test.each([
    ["--network", "none"],
    ["--allow-domain", "api.test"],
    ["--deny-net", address],
  ])("with %s ends an idle connection that was direct", async (...rule) => {
    const cut = await streamOf(open, "other.test");
    await barista("update", open.id, ...rule);
    expect((await cut.ended).code).toBeGreaterThan(0);
    expect(await curl(open, "https://other.test")).toMatch(/^curl/);
  });

  test.each([0, 600])("holds from a wake on, with a standby of %d s", async (standbySeconds) => {
    await box.pause({ standbySeconds });
    await barista("update", box.id, "--reset-allowed", "--allow-domain", "later.test");
    await box.resume({ requireMemory: true });
    expect(await curl(box, "https://later.test")).toBe("later.test");
    expect(await curl(box, "https://api.test")).toBe(NO_SUCH_NAME);
  });

  test("that removes the last allowed name leaves the internet closed", async () => {
    await box.update({ removeRules: ["api.test", "*.wide.test"] });
    expect(await curl(box, "https://other.test")).toBe(NO_SUCH_NAME);
    await box.update({ network: "default" });
    expect(await curl(box, "https://other.test")).toBe("other.test");
  });
});

test("mediated egress is open, and recorded", async () => {
  const image = await curlImage();
  const id = await barista("run", "--egress", "mediated", "--mem-mib", "256", image);
  expect(await barista("exec", id, "curl", "-s", "http://any.test")).toBe("any.test");
  expect(await barista("connections", id)).toMatch(/reached +http +any.test:80/);
  await barista("destroy", id);
});

test("the host's upstream proxy carries names that the host cannot resolve", async () => {
  const asked: string[] = [];
  const note = ({ method, url, headers }) =>
    asked.push(`${method} ${url} ${atob(headers["proxy-authorization"].slice(6))}`);
  const upstream = createServer((request, response) => note(request) && response.end("proxied"));
  upstream.on("connect", (request, socket) => {
    note(request);
    const server = connect(443, address, () => socket.write("HTTP/1.1 200 OK\r\n\r\n"));
    socket
      .on("error", () => {})
      .pipe(server.on("error", () => {}))
      .pipe(socket);
  });
  await once(upstream.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => upstream.close().closeAllConnections());
  const url = `http://me:p%40ss@127.0.0.1:${upstream.address().port}`;
  const args = [...node.settings.args, "--upstream-proxy", url];
  await node.restart("SIGTERM", { ...node.settings, args });

  internet.addresses = { "api.test": undefined };
  expect(await curl(box, "https://api.test")).toBe("api.test");
  expect(await curl(box, "http://api.test/path")).toBe("proxied");
  expect(await curl(box, `${via(address)} https://other.test`)).toBe(TLS_REFUSED);
  expect(asked).toEqual(["CONNECT api.test:443 me:p@ss", "GET http://api.test:80/path me:p@ss"]);
  // An address that is open must not carry a name that is not.
  await box.update({ allowNets: [address] });
  await curl(box, `${via(address)} http://other.test`);
  expect(asked.at(-1)).toBe(`CONNECT ${address}:80 me:p@ss`);
  expect(node.log).not.toMatch(/p(%40|@)ss/);
});
