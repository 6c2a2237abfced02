import { mkdtemp, readFile, rm } from "node:fs/promises";
import { get } from "node:https";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, expect, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { launch } from "../cli/cli.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { startNode } from "../support/node.js";
import { outsideHost } from "../support/outside-host.js";

const dir = await mkdtemp(join(tmpdir(), "barista-tls-"));
// Its link gives this host an address beyond loopback.
const outside = await outsideHost();
afterAll(() => Promise.all([rm(dir, { recursive: true }), outside.close()]));

async function selfSigned(name: string) {
  const [cert, key] = [join(dir, `${name}.crt`), join(dir, `${name}.key`)];
  const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=node";
  const names = ["-addext", `subjectAltName=IP:${outside.gateway}`];
  await run("openssl", [...request.split(" "), ...names, "-out", cert, "-keyout", key]);
  return { cert, key };
}

const [ours, other] = [await selfSigned("ours"), await selfSigned("other")];
const serving = (key: string) => [
  "--listen",
  "0.0.0.0:0",
  "--tls-cert",
  ours.cert,
  "--tls-key",
  key,
];
const node = await nodeForFile({ args: [...serving(ours.key), "--allow-anonymous"] });
const port = node.addresses[1].split(":").at(-1);
const address = `${outside.gateway}:${port}`;
const token = (await readFile(join(node.dataDir, "token"), "utf8")).trim();

const barista = (args: string[], env = {}) =>
  launch(args, {
    env: { BARISTA_NODE: address, BARISTA_TOKEN: token, BARISTA_CA_FILE: ours.cert, ...env },
  }).finish("piped");

test("a client beyond loopback runs commands over TLS, with the token", async () => {
  const id = await node.run(await busyboxImage());
  expect(await barista(["exec", id, "cat"])).toEqual({ code: 0, stdout: "piped", stderr: "" });
});

test("HTTP/1.1 is served too, and anonymous access ends at loopback", async () => {
  const ca = await readFile(ours.cert);
  const statusWith = (headers) =>
    new Promise((resolve, reject) => {
      const options = { ca, headers, agent: false };
      get(`https://${address}/metrics`, options, (reply) => resolve(reply.resume().statusCode)).on(
        "error",
        reject,
      );
    });
  expect([await statusWith({ authorization: `Bearer ${token}` }), await statusWith({})]).toEqual([
    200, 401,
  ]);
});

test.each([
  ["another authority", ["--ca-file", other.cert], /certificate .* is not trusted/],
  ["a name that the certificate lacks", ["--node", `https://127.0.0.1:${port}`], /is not trusted/],
  ["a client without TLS", ["--node", `http://${address}`], /error: /],
])("%s gets nowhere", async (_, args, message) => {
  expect(await barista(["ls", ...args])).toMatchObject({
    code: 1,
    stdout: "",
    stderr: expect.stringMatching(message),
  });
});

test("a node refuses to serve beyond loopback in the clear, or with another certificate's key", async () => {
  await expect(startNode({ args: ["--listen", "http://0.0.0.0:0"] })).rejects.toThrow(
    /in the clear/,
  );
  await expect(startNode({ args: serving(other.key) })).rejects.toThrow(/cannot be used.*mismatch/);
});
