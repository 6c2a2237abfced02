// A real guest tells no lies, and a real gap takes a minute. Here the guest and the time are played.

import { Readable } from "node:stream";
import { create } from "@bufbuild/protobuf";
import {
  Code,
  createClient,
  createHandlerContext,
  createRouterTransport,
  type ServiceImpl,
} from "@connectrpc/connect";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { GuestAgent } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import {
  ErrorReason,
  NodeAgent,
  ReadFileRequestSchema,
  StatPathRequestSchema,
  WriteFileRequestSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { fileCalls } from "./files.js";

type Guest = Partial<ServiceImpl<typeof GuestAgent>>;

const UNREACHABLE = { reason: ErrorReason.GUEST_UNREACHABLE };
const never = new Promise<never>(() => {});
const wait = (seconds: number) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

/** The three calls on a guest. Each runs to its end, however much time that takes. */
function nodeWith(guest: Guest) {
  const transport = createRouterTransport((router) => router.service(GuestAgent, guest));
  const client = createClient(GuestAgent, transport);
  const calls = fileCalls(() => ({ client, closed: new AbortController().signal, close() {} }));
  const context = createHandlerContext({
    service: NodeAgent,
    method: NodeAgent.method.writeFile,
    protocolName: "grpc",
    requestMethod: "POST",
    url: "http://node",
  });
  const finish = async <T>(call: T | Promise<T>) =>
    (await Promise.all([call, vi.advanceTimersByTimeAsync(3_600_000)]))[0];

  async function download(limit: bigint, gapSeconds: number) {
    let bytes = 0;
    for await (const { data } of calls.readFile(
      create(ReadFileRequestSchema, { limit }),
      context,
    )) {
      bytes += data?.length ?? 0;
      await wait(gapSeconds);
    }
    return bytes;
  }
  async function* frames(gapsSeconds: number[]) {
    yield create(WriteFileRequestSchema, { frame: { case: "open", value: {} } });
    for (const seconds of gapsSeconds) {
      await wait(seconds);
      yield create(WriteFileRequestSchema, { frame: { case: "chunk", value: Uint8Array.of(1) } });
    }
  }
  return {
    read: (limit = 0n, gapSeconds = 0) => finish(download(limit, gapSeconds)),
    write: (...gapsSeconds: number[]) => finish(calls.writeFile(frames(gapsSeconds), context)),
    send: (...sent: object[]) => {
      const stream = Readable.from(sent.map((frame) => create(WriteFileRequestSchema, { frame })));
      return finish(calls.writeFile(stream, context));
    },
    stat: () => finish(calls.statPath(create(StatPathRequestSchema), context)),
  };
}

const sends = (...chunks: object[]): Guest => ({
  async *readFile() {
    yield* chunks;
  },
});

const counts = (surplus = 0n): Guest => ({
  async writeFile(frames) {
    let bytesWritten = surplus;
    for await (const { frame } of frames) if (frame.case === "chunk") bytesWritten++;
    return { bytesWritten };
  },
});

const byte = { data: Uint8Array.of(1) };

test("an upload may take any time, but no gap may reach 60 s", async () => {
  expect(await nodeWith(counts()).write(59, 59, 59)).toEqual({ bytesWritten: 3n });
  await expect(nodeWith(counts()).write(1, 61)).rejects.toMatchObject({
    code: Code.DeadlineExceeded,
  });
});

test("an upload that announces a commit is not whole without one", async () => {
  const open = { case: "open", value: { endsWithCommit: true } };
  const chunk = { case: "chunk", value: Uint8Array.of(1) };
  const node = nodeWith(counts());
  expect(await node.send(open, chunk, { case: "commit", value: true })).toEqual({
    bytesWritten: 1n,
  });
  await expect(node.send(open, chunk)).rejects.toMatchObject({ code: Code.Aborted });
});

test("a download waits for a client that is slow", async () => {
  expect(await nodeWith(sends(byte, byte, { eof: true })).read(0n, 600)).toBe(2);
});

test.each(["read", "write", "stat"] as const)("a %s gives up on a silent guest", async (call) => {
  const node = nodeWith({
    async *readFile() {
      yield byte;
      await never;
    },
    writeFile: () => never,
    statPath: () => never,
  });
  await expect(node[call]()).rejects.toMatchObject(UNREACHABLE);
});

test.each([
  ["stops short of the end", [byte]],
  ["passes the limit", [byte, byte, byte, { eof: true }]],
  ["sends empty chunks", [{}, { eof: true }]],
])("a download fails if the guest %s", (_what, chunks) =>
  expect(nodeWith(sends(...chunks)).read(2n)).rejects.toMatchObject(UNREACHABLE),
);

test("an upload fails if the guest miscounts it, or claims success before its end", async () => {
  await expect(nodeWith(counts(1n)).write(1)).rejects.toMatchObject(UNREACHABLE);
  await expect(nodeWith({ writeFile: async () => ({}) }).write(1)).rejects.toMatchObject(
    UNREACHABLE,
  );
});

test("a mode and a time that cannot be are not passed on", async () => {
  const statPath = () => ({ exists: true, mode: 0xffff_ffff, modifiedAt: { seconds: 2n ** 60n } });
  expect(await nodeWith({ statPath }).stat()).toMatchObject({
    mode: 0o7777,
    modifiedAt: undefined,
  });
});
