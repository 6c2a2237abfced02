import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect } from "node:net";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { Barista, type InstanceHandle } from "../../src/sdk/index.js";
import { cliFor, launch } from "../cli/cli.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";

const node = await nodeForFile({ args: ["--listen", "127.0.0.1:0"] });
const { barista } = cliFor(node.socket);
const keyed = async (...flags: string[]) => ({
  BARISTA_NODE: node.addresses[1],
  BARISTA_TOKEN: await barista("key", "create", `key${flags.length}`, ...flags),
});
const sdk = new Barista({ node: node.socket });
afterAll(() => sdk.close());

// Port 7 echoes, and port 8 answers only once its input has ended. On Debian's gVisor a pause
// interrupts `accept`, which ends nc.
const SERVERS = "serve() { while :; do nc -ll -p $1 -e $2; done; }; serve 7 cat & serve 8 md5sum";
let box: InstanceHandle;
beforeAll(async () => {
  box = await sdk.run(await busyboxImage(), { command: ["sh", "-c", SERVERS], memMib: 128 });
});

test("a key's holder reaches a port that is not published, and each direction ends by itself", async () => {
  const env = await keyed();
  const forward = launch(["forward", box.id, "0:8"], { env });
  onTestFinished(() => void forward.child.kill());
  const port = Number(await forward.printed(/127\.0\.0\.1:(\d+)/));
  await box.pause();
  const data = randomBytes(5 << 20);
  const sum = `${createHash("md5").update(data).digest("hex")}  -\n`;
  const ask = () => text(connect({ port, host: "127.0.0.1", allowHalfOpen: true }).end(data));
  expect(await Promise.all([ask(), ask()])).toEqual([sum, sum]);
  expect(await launch(["forward", box.id, "--stdio", "8"], { env }).finish(data)).toMatchObject({
    code: 0,
    stdout: sum,
  });
});

test("a read-only key, a closed port and the agent's own are refused", async () => {
  const env = await keyed("--read-only");
  expect((await launch(["forward", box.id, "--stdio", "7"], { env }).finish()).stderr).toContain(
    "read-only",
  );
  await expect(box.dial(9)).rejects.toThrow("port 9");
  await expect(box.dial(7071)).rejects.toThrow("cannot be forwarded");
});

test("a pause cuts a connection with an error, and a silent one holds off the TTL", async () => {
  const cut = once((await box.dial(7)).resume(), "error");
  await box.pause();
  expect((await cut)[0].message).toContain("paused");

  const socket = await box.dial(7);
  await node.update(box.id, { ttlSeconds: 1n });
  await setTimeout(2500);
  expect(await text(socket.end("still here"))).toBe("still here");
  await node.untilState(box.id, InstanceState.PAUSED);
});

test("with --awake-while-busy, a detached command keeps its instance awake only while it computes", async () => {
  await barista("update", box.id, "--ttl", "1h", "--awake-while-busy");
  await box.resume();
  const work = "timeout 7 sh -c 'while :; do :; done'; touch /done; sleep 1000";
  await barista("exec", "--detach", box.id, "sh", "-c", work);
  await node.update(box.id, { ttlSeconds: 3n });
  await node.untilState(box.id, InstanceState.PAUSED);
  await box.stop();
  expect(
    await node.api.statPath({ instanceId: box.id, path: "/done", allowStopped: true }),
  ).toMatchObject({ exists: true });
});
