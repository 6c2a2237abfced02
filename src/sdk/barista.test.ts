// A scripted server stands in for the node here, to do what a sound node never would.
import { EventEmitter, once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { createServer, type ServerHttp2Session } from "node:http2";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { ConnectError, type HandlerContext, type ServiceImpl } from "@connectrpc/connect";
import { connectNodeAdapter } from "@connectrpc/connect-node";
import { expect, onTestFinished, test } from "vitest";
import { BaristaError } from "../core/errors.js";
import { toConnectError } from "../core/wire-errors.js";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  Barista,
  type BaristaOptions,
  Code,
  ErrorReason,
  InstanceState,
  OperationState,
} from "./index.js";

const DIGEST = `sha256:${"a".repeat(64)}`;
const MIB = Buffer.alloc(1 << 20);
const queued = () => ({ opId: "OP", kind: "pause", state: OperationState.QUEUED });
const done = () => ({ state: OperationState.DONE, instanceId: "ID" });
const exit = (code: number) => ({ frame: { case: "exit", value: { code } } }) as const;
const attached = { frame: { case: "attached", value: {} } } as const;
const stdout = (value: Uint8Array) => ({ frame: { case: "stdout", value } }) as const;

async function scripted(
  script: Partial<ServiceImpl<typeof NodeAgent>>,
  options: BaristaOptions = {},
  windowBytes = 65_535,
) {
  const dir = await mkdtemp(join(tmpdir(), "barista-sdk-"));
  const node = join(dir, "node.sock");
  const getInstance = () => ({ spec: { instanceId: "ID" }, state: InstanceState.RUNNING });
  const server = createServer(
    { settings: { initialWindowSize: windowBytes } },
    connectNodeAdapter({ routes: (to) => to.service(NodeAgent, { getInstance, ...script }) }),
  ).on("session", (session) => session.setLocalWindowSize(windowBytes));
  const sessions: ServerHttp2Session[] = [];
  await once(server.on("session", (session) => sessions.push(session)).listen(node), "listening");
  const hangUp = () => {
    for (const session of sessions) session.destroy();
  };
  onTestFinished(async () => {
    hangUp();
    server.close();
    await rm(dir, { recursive: true });
  });
  const barista = new Barista({ node, token: "", ...options });
  return { barista, instance: await barista.connect("box"), hangUp, sessions };
}

test("the token goes out as a bearer token, without its line ending", async () => {
  const { barista } = await scripted(
    { getNodeInfo: (_, call) => ({ nodeId: String(call.requestHeader.get("authorization")) }) },
    { token: "secret\r\n" },
  );
  expect((await barista.info()).nodeId).toBe("Bearer secret");
});

test("a malformed token is refused without being quoted", () => {
  expect(() => new Barista({ token: "sec\nret" })).toThrow(/^The token is not one word/);
});

test("the wait for a busy instance ends with the signal or the client", async () => {
  const { barista, instance } = await scripted({
    pauseInstance: (_, call) => once(call.signal, "abort").then(done),
  });
  const canceled = { name: "BaristaError", code: Code.Canceled };
  const pause = instance.pause().catch((error) => error);
  await expect(instance.pause({ signal: AbortSignal.timeout(100) })).rejects.toMatchObject(
    canceled,
  );
  barista.close();
  expect(await pause).toMatchObject(canceled);
});

test("a run is one request, which has the TTL once", async () => {
  const requests = [];
  const { barista } = await scripted({
    runInstance(request) {
      requests.push(request);
      return done();
    },
  });
  await barista.run(`app@${DIGEST}`, { ttlSeconds: 60, readyTimeoutMs: 0 });
  const value = { spec: { ttlSeconds: 60n }, policy: { ttlSeconds: 0n } };
  expect(requests).toMatchObject([{ source: { case: "create", value }, readyTimeoutMs: 1 }]);
});

test("results, their parts and handles can be written as JSON, and keep their bigints", async () => {
  const instance = { spec: { instanceId: "ID", ttlSeconds: 60n }, createdAt: { seconds: 1n } };
  const { barista, instance: box } = await scripted({
    getInstance: () => instance,
    listInstances: () => ({ instances: [instance] }),
    keepAwake: () => instance,
    pauseInstance: () => ({ ...done(), opId: "OP", createdAt: { seconds: 1n } }),
    collectGarbage: done,
    async *watchEvents() {
      yield { cursor: 7n };
    },
    async *listDirectory() {
      yield { entries: [{ sizeBytes: 3n }] };
    },
    async *exec() {
      yield attached;
      yield exit(3);
    },
  });
  const asJson = (value: unknown) => JSON.parse(JSON.stringify(value));
  const got = await box.get();
  expect(got.spec.ttlSeconds).toBe(60n);
  const json = { spec: { ttlSeconds: "60" }, createdAt: "1970-01-01T00:00:01Z", ready: false };
  expect(asJson([got, { ...got }, ...(await barista.list())])).toMatchObject([json, json, json]);
  expect(asJson(await box.pause())).toMatchObject({ opId: "", state: "OPERATION_STATE_DONE" });
  expect(asJson(await barista.collectGarbage())).toMatchObject({ snapshotBytes: "0" });
  await using events = await barista.events();
  expect(asJson((await events.next()).value)).toMatchObject({ cursor: "7" });
  expect(asJson((await box.files.list("/").next()).value)).toMatchObject({ sizeBytes: "3" });
  await using lease = await box.keepAwake({ lease: "mine" });
  const command = await box.spawn("true");
  expect(asJson([box, lease, command, await command.wait()])).toMatchObject([
    { id: "ID" },
    { name: "mine" },
    { id: command.id },
    { code: 3 },
  ]);
});

test("only a cursor of 0 that the caller gives replays all events", async () => {
  const { barista } = await scripted({
    async *watchEvents({ fromOldest }) {
      yield { message: String(fromOldest) };
    },
  });
  for (const fromCursor of [undefined, 0n, 1n]) {
    await using events = await barista.events({ fromCursor });
    expect((await events.next()).value.message).toBe(String(fromCursor === 0n));
  }
});

test("a timeout that only the call holds outlasts a garbage collection", async () => {
  async function* oneReply(_: unknown, call: HandlerContext) {
    yield {};
    await once(call.signal, "abort");
  }
  const { instance } = await scripted({ watchEvents: oneReply, watchPath: oneReply });
  const soon = () => ({ signal: AbortSignal.timeout(500) });
  const endOf = async (opening: Promise<AsyncIterable<unknown>>) => {
    for await (const _ of await opening);
  };
  const ends = [instance.events(soon()), instance.files.watch("/", soon())].map((opening) =>
    endOf(opening).catch(({ code }) => code),
  );
  await setTimeout(100);
  setFlagsFromString("--expose-gc");
  runInNewContext("gc")();
  expect(await Promise.all(ends)).toEqual([Code.Canceled, Code.Canceled]);
});

test("a signal ends the release of a lease whose renewal is stuck", async () => {
  const stop = new AbortController();
  const calls = new EventEmitter();
  let hasLease = false;
  const { instance } = await scripted({
    async keepAwake(_, call) {
      if (hasLease) {
        calls.emit("renewal");
        await once(call.signal, "abort");
      }
      hasLease = true;
      return {};
    },
  });
  const renewing = once(calls, "renewal");
  const lease = await instance.keepAwake({ seconds: 3 });
  await renewing;
  const release = lease.release({ signal: stop.signal });
  stop.abort();
  const outcome = await Promise.race([release.catch((error) => error), setTimeout(0)]);
  expect(outcome).toMatchObject({ code: Code.Canceled });
});

test("an operation is followed to its failure, which is thrown", async () => {
  const error = { reason: ErrorReason.RESOURCES_EXHAUSTED, message: "The disk is full." };
  const { instance } = await scripted({
    pauseInstance: queued,
    async *watchOperation() {
      yield { state: OperationState.RUNNING };
      yield { state: OperationState.FAILED, error };
    },
  });
  const seen: string[] = [];
  const pause = instance.pause({ onProgress: ({ state }) => seen.push(OperationState[state]) });
  await expect(pause).rejects.toMatchObject(error);
  expect(seen).toEqual(["QUEUED", "RUNNING", "FAILED"]);
});

test("a node that stays away during an operation leaves the caller its id", async () => {
  const { instance, hangUp } = await scripted(
    {
      pauseInstance: queued,
      async *watchOperation(_, call) {
        yield { ...queued(), state: OperationState.RUNNING };
        await once(call.signal, "abort");
      },
    },
    { retryTimeoutMs: 0 },
  );
  const pause = instance.pause({
    onProgress: ({ state }) => state === OperationState.RUNNING && hangUp(),
  });
  await expect(pause).rejects.toThrow("barista operation OP");
});

test("a signal ends the wait for an operation", async () => {
  const stop = new AbortController();
  const { instance } = await scripted({
    pauseInstance: queued,
    async *watchOperation(_, call) {
      stop.abort();
      await once(call.signal, "abort");
      yield done();
    },
  });
  const pause = instance.pause({ signal: stop.signal });
  await expect(pause).rejects.toMatchObject({ name: "BaristaError", code: Code.Canceled });
});

test("a create repeated with the caller's key is the same request; without one it is not", async () => {
  const requests: unknown[] = [];
  const { barista } = await scripted({
    createInstance: (request) => {
      requests.push(request);
      return done();
    },
  });
  for (const idempotencyKey of ["key", "key", undefined, undefined]) {
    await barista.create(`app@${DIGEST}`, { idempotencyKey });
  }
  expect(requests[0]).toEqual(requests[1]);
  expect(requests[2]).not.toEqual(requests[3]);
});

test("leaving a loop over events ends the subscription", async () => {
  let ended: Promise<unknown> | undefined;
  const { barista } = await scripted({
    async *watchEvents(_, call) {
      ended = once(call.signal, "abort");
      yield { cursor: 7n };
      await ended;
    },
  });
  for await (const { cursor } of await barista.events()) {
    expect(cursor).toBe(7n);
    break;
  }
  await ended;
});

test("a command whose stream ends without an exit status is attached to again, until that is given up", async () => {
  const openings = [];
  const { instance } = await scripted({
    async *exec(frames) {
      const { frame } = (await frames[Symbol.asyncIterator]().next()).value;
      if (openings.push(frame) > 1) return;
      yield attached;
      yield stdout(Buffer.from("half"));
    },
  });
  const running = instance.exec(["true"], { reattachTimeoutMs: 50 });
  await expect(running).rejects.toThrow(/without an exit status.*barista attach ID \w{26}/);
  const { processId, clientId } = openings[0].value;
  expect(openings[1]).toMatchObject({
    case: "attach",
    value: { processId, clientId, outputOffset: 4n },
  });
});

test("a start that is cut is sent again only once the guest has said that it never came", async () => {
  const openings = [];
  const { instance } = await scripted({
    async *exec(frames) {
      const count = openings.push((await frames[Symbol.asyncIterator]().next()).value.frame.case);
      if (count < 4)
        throw new ConnectError("", [Code.Aborted, Code.Unavailable, Code.NotFound][count - 1]);
      yield attached;
      yield exit(7);
    },
  });
  expect((await instance.exec(["true"])).exitCode).toBe(7);
  expect(openings).toEqual(["start", "attach", "attach", "start"]);
});

test("a command that prints too much for exec is ended", async () => {
  const { instance } = await scripted({
    async *exec(_, call) {
      yield attached;
      while (!call.signal.aborted) yield stdout(MIB);
    },
  });
  const flood = instance.exec(["yes"], { maxOutputBytes: 3 << 20 });
  await expect(flood).rejects.toMatchObject({ reason: ErrorReason.RESOURCES_EXHAUSTED });
});

test("output that nobody reads holds the command up, and none of it is lost", async () => {
  let sentMib = 0;
  const { instance } = await scripted({
    async *exec() {
      yield attached;
      for (; sentMib < 32; sentMib++) yield stdout(MIB);
      yield exit(0);
    },
  });
  const command = await instance.spawn(["yes"]);
  await setTimeout(1000);
  expect(sentMib).toBeLessThan(8);
  expect((await text(command.stdout)).length).toBe(32 << 20);
  expect((await command.wait()).code).toBe(0);
});

test("input that nobody reads holds the writer up, but not the command's end", async () => {
  const { instance } = await scripted({
    async *exec() {
      yield attached;
      await setTimeout(1000);
      yield exit(3);
    },
  });
  const command = await instance.spawn(["sleep", "1"]);
  let takenMib = 0;
  for (let mib = 0; mib < 32; mib++) command.stdin.write(MIB, (error) => error ?? takenMib++);
  expect((await command.wait()).code).toBe(3);
  expect(takenMib).toBeLessThan(8);
  expect(command.stdin.destroyed).toBe(true);
});

test("much input and much output at once do not wait for each other, even beside a download", async () => {
  const { instance } = await scripted(
    {
      async *exec(frames) {
        let takenBytes = 0n;
        yield attached;
        for await (const { frame } of frames) {
          if (frame.case === "endInput") yield exit(0);
          if (frame.case !== "stdin") continue;
          takenBytes += BigInt(frame.value.length);
          yield { frame: { case: "inputTaken", value: takenBytes } };
          yield stdout(frame.value);
        }
      },
      async *readFile() {
        for (let mib = 0; mib < 8; mib++) yield { data: MIB };
        yield { eof: true };
      },
    },
    {},
    // Like the node, and unlike HTTP/2's default, it takes more at once than a socket holds.
    4 << 20,
  );
  const commands = await Promise.all([1, 2, 3].map(() => instance.spawn(["cat"])));
  for (const { stdin } of commands) stdin.end(Buffer.alloc(4 << 20));
  const outputs = [instance.files.readFile("/file"), ...commands.map((it) => text(it.stdout))];
  expect((await Promise.all(outputs)).map(({ length }) => length >> 20)).toEqual([8, 4, 4, 4]);
});

test("more commands than HTTP/2 lets a client reset all share one connection", async () => {
  const { instance, sessions } = await scripted({
    async *exec(frames) {
      yield attached;
      yield exit(0);
      for await (const _ of frames);
    },
  });
  for (let count = 0; count < 1500; count++) await (await instance.spawn(["true"])).wait();
  expect(sessions).toHaveLength(1);
});

test("lists are fetched in pages, to the last", async () => {
  const next = ({ pageSize, pageToken }: { pageSize: number; pageToken: string }) =>
    pageSize > 0 && pageToken.length < 2 ? `${pageToken}+` : "";
  const { barista } = await scripted({
    listInstances: (page) => ({
      instances: [{ runtime: page.pageToken }],
      nextPageToken: next(page),
    }),
    listSnapshots: (page) => ({ snapshots: [{ name: page.pageToken }], nextPageToken: next(page) }),
  });
  expect((await barista.list()).map(({ runtime }) => runtime)).toEqual(["", "+", "++"]);
  expect((await barista.snapshots()).map(({ name }) => name)).toEqual(["", "+", "++"]);
});

test("a download that ends without its last chunk has failed", async () => {
  const { instance } = await scripted({
    async *readFile() {
      yield { data: MIB };
    },
  });
  await expect(instance.files.readFile("/half")).rejects.toThrow("incomplete");
});

test("a download goes no faster than its reader, and ends when the reader leaves", async () => {
  let sentMib = 0;
  let ended: Promise<unknown> | undefined;
  const { instance } = await scripted({
    async *readFile(_, call) {
      ended = once(call.signal, "abort");
      for (; !call.signal.aborted; sentMib++) yield { data: MIB };
    },
  });
  const stream = instance.files.createReadStream("/endless");
  await once(stream, "readable");
  await setTimeout(300);
  expect(sentMib).toBeLessThan(8);
  stream.destroy();
  await ended;
  const whole = instance.files.readFile("/endless", { maxBytes: 3 << 20 });
  await expect(whole).rejects.toMatchObject({ reason: ErrorReason.RESOURCES_EXHAUSTED });
});

test("an upload goes no faster than the node, and a refusal ends it", async () => {
  const { instance } = await scripted({
    async writeFile() {
      await setTimeout(300);
      throw toConnectError(new BaristaError(ErrorReason.GUEST_UNREACHABLE, "It is paused."));
    },
  });
  let takenMib = 0;
  async function* endless() {
    for (; ; takenMib++) yield MIB;
  }
  await expect(instance.files.writeFile("/file", endless())).rejects.toThrow(/^It is paused.$/);
  expect(takenMib).toBeLessThan(8);
});
