import { createSocket } from "node:dgram";
import { once } from "node:events";
import { createServer as createHttp2Server } from "node:http2";
import { type AddressInfo, createServer, type Server } from "node:net";
import { describe, expect, onTestFinished, test } from "vitest";
import { GUEST_PORT, HOST_NAME } from "../../src/core/guest-layout.js";
import { EventType, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { run } from "../../src/host/programs.js";
import { refusal } from "../support/driver.js";
import { readFile } from "../support/files.js";
import { nodeForFile } from "../support/fixtures.js";
import { livesOf, NOTING_HOOKS, runSession } from "../support/session.js";

const node = await nodeForFile();

async function listen(server: Server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => void server.close());
  return (server.address() as AddressInfo).port;
}

test("a guest that stops answering is reported, and can be paused and resumed with its memory", async () => {
  let word = "";
  const port = await listen(createServer((socket) => socket.on("error", () => {}).end(word)));
  const hooks = { ...NOTING_HOOKS, preSnapshotTimeoutMs: 100, postRestoreCmd: [] };
  const id = await runSession(node, { hooks, network: { allowHostPorts: [port] } });
  const lives = await livesOf(node, id);

  // The command's parent is the agent.
  const freeze = `kill -STOP $PPID; until nc ${HOST_NAME} ${port} | grep -q go; do sleep 0.5; done; kill -CONT $PPID`;
  const frozen = node.exec(id, ["sh", "-c", `(trap '' HUP; ${freeze}) >/dev/null 2>&1 & sleep 60`]);
  expect(await refusal(frozen)).toMatchObject({
    reason: "GUEST_UNREACHABLE",
    message: expect.stringContaining("has not answered"),
  });
  expect((await node.get(id)).state).toBe(InstanceState.RUNNING);

  const pause = await node.pause(id, { requireMemory: true });
  expect(pause.degraded).toContain("pre_snapshot_cmd may not have run");
  word = "go";
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
  await node.destroy(id);
});

test.each(["tcp", "udp"])(
  "the restore duties are done with the agent's %s port shut",
  async (protocol) => {
    const id = await runSession(node);
    const address = (await node.get(id)).network?.address;
    await node.pause(id);
    const table = `test_shut_${id}`;
    const rule = `ip daddr ${address} ${protocol} dport ${GUEST_PORT} drop`;
    await run("nft", ["-f", "-"], {
      input: `table ip ${table} {\n chain c {\n type filter hook output priority 0\n ${rule}\n }\n}\n`,
    });
    const resume = await node.resume(id, { requireMemory: true });
    await run("nft", ["delete", "table", "ip", table]);
    expect(resume.degraded).toBe("");
    expect((await node.eventsOf(resume)).map(({ type }) => type)).toContain(EventType.RESTORED);
    await node.destroy(id);
  },
);

describe("a guest that sends garbage", () => {
  const grpcFrame = (length: number, body: Buffer) => {
    const head = Buffer.alloc(5);
    head.writeUInt32BE(length, 1);
    return Buffer.concat([head, body]);
  };
  const replying = (bytes: Buffer) =>
    createHttp2Server().on("stream", (stream) => {
      stream.on("error", () => {}).respond({ ":status": 200, "content-type": "application/grpc" });
      stream.end(bytes);
    });
  const impostors = {
    "bytes that are not HTTP/2": () =>
      createServer((socket) => socket.on("error", () => {}).end(Buffer.alloc(100_000, 0xfe))),
    "a message that does not decode": () => replying(grpcFrame(64, Buffer.alloc(64, 0xff))),
    "a message of 4 GiB": () => replying(grpcFrame(2 ** 32 - 1, Buffer.alloc(4 << 20))),
  };

  test.each(Object.entries(impostors))("%s cost an error, and no session", async (_, impostor) => {
    const id = await runSession(node, { hooks: NOTING_HOOKS });
    const lives = await livesOf(node, id);
    const address = (await node.get(id)).network?.address;
    await node.pause(id);

    const table = `test_impostor_${id}`;
    const port = await listen(impostor());
    const liar = createSocket("udp4");
    await once(liar.bind(0), "listening");
    liar.on("message", (_, from) => liar.send(Buffer.alloc(64, 0xff), from.port, from.address));
    onTestFinished(() => void liar.close());
    const rule = Object.entries({ tcp: port, udp: liar.address().port })
      .map(
        ([protocol, to]) =>
          `ip daddr ${address} ${protocol} dport ${GUEST_PORT} redirect to :${to}`,
      )
      .join("\n");
    await run("nft", ["-f", "-"], {
      input: `table ip ${table} {\n chain c {\n type nat hook output priority -100\n ${rule}\n }\n}\n`,
    });
    expect((await node.resume(id)).degraded).toContain("the restore duties may not have run");
    expect((await refusal(node.exec(id, ["true"]))).reason).toBe("GUEST_UNREACHABLE");
    expect((await refusal(readFile(node, id, "/log"))).reason).toBe("GUEST_UNREACHABLE");
    await node.events(id, ({ type, opId }) => type === EventType.DEGRADATION && !opId);
    expect((await node.pause(id)).degraded).toContain("pre_snapshot_cmd may not have run");

    await run("nft", ["delete", "table", "ip", table]);
    await node.resume(id, { requireMemory: true });
    expect(await livesOf(node, id)).toEqual(lives);
    await node.destroy(id);
  });
});
