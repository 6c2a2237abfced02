import { once } from "node:events";
import { readFileSync, statSync } from "node:fs";
import { connect, connect as connectHttp2 } from "node:http2";
import { connect as connectSocket } from "node:net";
import { join } from "node:path";
import { Code, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { ulid } from "ulid";
import { expect, onTestFinished, test } from "vitest";
import {
  ErrorDetailSchema,
  ErrorReason,
  InstanceState,
  NodeAgent,
  SubstrateHealth,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { key, refusal } from "../support/driver.js";
import { nodeForFile, nodeForTest } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { startNode } from "../support/node.js";

const node = await nodeForFile({ args: ["--listen", "127.0.0.1:0"] });
const image = await busyboxImage();
const baseUrl = `http://${node.addresses[1]}`;
const headers = {
  authorization: `Bearer ${readFileSync(join(node.dataDir, "token"), "utf8").trim()}`,
};
const overTcp = createClient(NodeAgent, createGrpcTransport({ baseUrl }));

const post = (url, extraHeaders) =>
  fetch(`${url}/${NodeAgent.typeName}/GetNodeInfo`, {
    method: "POST",
    headers: { "content-type": "application/json", ...extraHeaders },
    body: "{}",
  });

test("node info names the node, its processor and what its runtime can do", async () => {
  const info = await node.api.getNodeInfo({});
  expect(info).toMatchObject({
    nodeId: expect.stringMatching(/^\w{26}$/),
    cpuClass: expect.stringMatching(/^cpu-\w{16}$/),
  });
  expect(info.runtimes[0]).toMatchObject({
    name: "runsc",
    health: SubstrateHealth.HEALTHY,
    capabilities: { memorySnapshot: true, hardwareIsolation: false },
  });
});

test("the socket and the data directory are root's alone", () => {
  expect([node.socket, node.dataDir].map((path) => statSync(path).mode & 0o777)).toEqual([
    0o600, 0o700,
  ]);
});

test("TCP serves gRPC, and Connect over HTTP/1.1, to callers with the token", async () => {
  const { nodeId } = await overTcp.getNodeInfo({}, { headers });
  expect((await (await post(baseUrl, headers)).json()).nodeId).toBe(nodeId);
  expect((await refusal(overTcp.getNodeInfo({}))).code).toBe(Code.Unauthenticated);
  expect((await post(baseUrl, { authorization: headers.authorization.slice(0, -1) })).status).toBe(
    401,
  );
});

test("a caller without the token is refused before its message has arrived", async () => {
  const session = connectHttp2(baseUrl);
  onTestFinished(() => session.destroy());
  const call = session.request({
    ":method": "POST",
    ":path": `/${NodeAgent.typeName}/GetNodeInfo`,
    "content-type": "application/grpc",
  });
  call.write(Buffer.of(0, 0, 16, 0, 0));
  const [reply] = await once(call.resume(), "response");
  expect(reply["grpc-status"]).toBe(String(Code.Unauthenticated));
  await once(call, "close");
});

test("only callers on the socket may have the node read an image from its host", async () => {
  const pull = overTcp.pullImage({ image, ...key() }, { headers });
  const spec = {
    instanceId: ulid(),
    template: { oci: { image, digest: `sha256:${"0".repeat(64)}` } },
  };
  expect((await refusal(pull)).code).toBe(Code.PermissionDenied);
  expect((await refusal(overTcp.createInstance({ spec, ...key() }, { headers }))).code).toBe(
    Code.PermissionDenied,
  );
});

test("anonymous access is for programs on loopback, and not for web pages", async () => {
  const open = await nodeForTest({ args: ["--listen", "127.0.0.1:0", "--allow-anonymous"] });
  const url = `http://${open.addresses[1]}`;
  expect((await post(url)).status).toBe(200);
  expect((await post(url, { origin: "http://example.test" })).status).toBe(403);
  await expect(startNode({ args: ["--listen", "0.0.0.0:0", "--allow-anonymous"] })).rejects.toThrow(
    /beyond loopback/,
  );
});

test("WatchEvents sends its headers before any event", async () => {
  const session = connect("http://node", { createConnection: () => connectSocket(node.socket) });
  onTestFinished(() => session.destroy());
  const stream = session.request({
    ":method": "POST",
    ":path": `/${NodeAgent.typeName}/WatchEvents`,
    "content-type": "application/grpc",
  });
  const [response] = await once(stream.end(Buffer.alloc(5)), "response");
  expect(response[":status"]).toBe(200);
  await node.pull(image);
  expect((await once(stream, "data"))[0].toString()).toContain("fetch-image");
});

test("garbage on the wire ends that connection and no other", async () => {
  for (const garbage of ["PRI * HTTP/2.0\r\n\r\nnonsense, and more of it", "\0\xff\r\n\r\n"]) {
    await once(
      connectSocket(node.socket)
        .on("error", () => {})
        .end(garbage)
        .resume(),
      "close",
    );
  }
  expect((await node.api.getNodeInfo({})).nodeId).not.toBe("");
});

test("a reason travels in the message, the trailer and the details", async () => {
  const error = await node.api
    .createInstance({ spec: { instanceId: "x" }, ...key() })
    .catch((e) => e);
  expect(error.rawMessage).toMatch(/^ERROR_REASON_INVALID_SPEC: .*"x" is not a ULID/);
  expect(error.metadata.get("barista-reason")).toBe("ERROR_REASON_INVALID_SPEC");
  expect(error.findDetails(ErrorDetailSchema)[0].reason).toBe(ErrorReason.INVALID_SPEC);
});

test.each([
  ["no digest", { template: { oci: { image: "python:3.12" } } }, "INVALID_SPEC"],
  ["a relative working folder", { process: { workdir: "work" } }, "INVALID_SPEC"],
  ["a NUL in a command", { process: { startCmd: ["a\0b"] } }, "INVALID_SPEC"],
  ["a port out of range", { network: { allowHostPorts: [70_000] } }, "INVALID_SPEC"],
  ["too little memory", { resources: { memMib: 1n } }, "INVALID_SPEC"],
  ["more processors than the host has", { resources: { vcpu: 100_000 } }, "RESOURCES_EXHAUSTED"],
  ["an unknown runtime", { runtime: "none" }, "CAPABILITY_MISSING"],
  ["a URL for a domain", { network: { allowDomains: ["https://a.example"] } }, "INVALID_SPEC"],
])("a spec with %s is refused, and no instance is made", async (_what, change, reason) => {
  const spec = await node.spec(image, change);
  expect((await refusal(node.api.createInstance({ spec, ...key() }))).reason).toBe(reason);
  expect((await refusal(node.get(spec.instanceId))).code).toBe(Code.NotFound);
});

test.each([
  ["arch", "INVALID_SPEC"],
  ["templateHash", "INVALID_SPEC"],
  ["runtimeBundleRef", "BUNDLE_MISMATCH"],
])("a pinned %s is checked", async (field, reason) => {
  const spec = await node.spec(image);
  spec.template[field] = "another";
  expect((await refusal(node.api.createInstance({ spec, ...key() }))).reason).toBe(reason);
});

test("an image that cannot be found fails the create", async () => {
  const oci = { image: "oci:/nowhere:latest", digest: `sha256:${"1".repeat(64)}` };
  const spec = { instanceId: ulid(), template: { oci } };
  const { error } = await node.settle(node.api.createInstance({ spec, ...key() }));
  expect(error.reason).toBe(ErrorReason.TEMPLATE_NOT_FOUND);
  expect((await node.get(spec.instanceId)).state).toBe(InstanceState.FAILED);
});

test("an instance takes one operation at a time", async () => {
  const hooks = { preSnapshotCmd: ["sleep", "1000"], preSnapshotTimeoutMs: 600_000 };
  const instanceId = await node.run(image, { hooks });
  const pause = await node.api.pauseInstance({ instanceId, ...key() });
  expect(pause.steps.map(({ name }) => name)).toEqual(["quiesce", "save", "release"]);
  expect(await refusal(node.api.stopInstance({ instanceId, ...key() }))).toMatchObject({
    code: Code.FailedPrecondition,
    reason: "CONCURRENT_OPERATION",
    message: expect.stringContaining(pause.opId),
  });
});

test("a name stands for its instance in any case, until that is destroyed", async () => {
  const id = await node.create(image, {}, { policy: { name: "Writer" } });
  expect((await node.get("WRITER")).spec.instanceId).toBe(id);
  await expect(node.create(image, {}, { policy: { name: "writer" } })).rejects.toThrow(id);
  await node.destroy("writer");
  expect(await node.create(image, {}, { policy: { name: "writer" } })).not.toBe(id);
});
