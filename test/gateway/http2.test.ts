import { once } from "node:events";
import { readFileSync } from "node:fs";
import { connect } from "node:http2";
import { text } from "node:stream/consumers";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { PortAccess } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { run } from "../../src/host/programs.js";
import { nodeForFile } from "../support/fixtures.js";
import { nodeImage, SYSTEM_PYTHON } from "../support/images.js";

const node = await nodeForFile({ gateway: true });
const SOURCE = readFileSync(new URL("../workloads/http2.cjs", import.meta.url), "utf8");
const CLIENT = `
import grpc, queue, sys
channel = grpc.insecure_channel(sys.argv[1], [("grpc.default_authority", sys.argv[2]), ("grpc.enable_http_proxy", 0)])
try:
    print(channel.unary_unary("/Echo/Once")(b"x" * 1000000) == b"x" * 1000000)
    asked = queue.Queue()
    answers = channel.stream_stream("/Echo/Stream")(iter(asked.get, None))
    for word in b"one", b"two":
        asked.put(word)
        print(next(answers).decode())
    asked.put(None)
    print(list(answers), answers.code().name)
    channel.unary_unary("/Echo/Fail")(b"")
except grpc.RpcError as error:
    print(error.code().name, error.details())`;
const grpcAt = (host: string) => run(SYSTEM_PYTHON, ["-c", CLIENT, node.gateway, host]);

let id: string;
beforeAll(async () => {
  const process = { startCmd: ["node", "-e", SOURCE], readyCmd: ["test", "-e", "/tmp/ready"] };
  const ports = [{ port: 8000 }, { port: 8001 }, { port: 8002, access: PortAccess.PRIVATE }];
  id = await node.run(await nodeImage(), { process }, { policy: { ports } });
});

test("a stock gRPC client makes calls and streams, gets their status, and wakes the instance", async () => {
  const printed = "True\none\ntwo\n[] OK\nNOT_FOUND 2.0\n";
  expect(await grpcAt(`8000-${id}.localhost`)).toBe(printed);
  await node.pause(id);
  expect(await grpcAt(`8000-${id}.localhost`)).toBe(printed);
});

test("a refusal reaches a gRPC client as a status with its reason", async () => {
  expect(await grpcAt(`8002-${id}.localhost`)).toMatch(/^UNAUTHENTICATED .*token/);
});

test("requests in HTTP/2 reach a server that has only HTTP/1.1, several on one connection", async () => {
  const session = connect(`http://${node.gateway}`);
  onTestFinished(() => session.close());
  const host = `8001-${id}.localhost`;
  const post = (body: string) =>
    text(session.request({ ":method": "POST", ":authority": host, ":path": "/" }).end(body));
  const bodies = ["a", "b".repeat(200_000), ""];
  expect(await Promise.all(bodies.map(post))).toEqual(bodies.map((it) => `1.1 ${host} ${it}`));
});

test("a client that resets a call which is being refused does the node no harm", async () => {
  const session = connect(`http://${node.gateway}`);
  onTestFinished(() => session.destroy());
  const headers = {
    ":method": "POST",
    ":authority": `8000-${id}.localhost`,
    "content-type": "application/grpc",
  };
  await node.stop(id);
  const calls = Array.from({ length: 20 }, () => session.request(headers).on("error", () => {}));
  for (const call of calls) call.write("unread", () => call.close());
  await Promise.all(calls.map((call) => once(call.resume(), "close").catch(() => {})));
  expect(await grpcAt(`8000-${id}.localhost`)).toMatch(/^UNAVAILABLE .*STOPPED/);
});
