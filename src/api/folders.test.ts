// A real guest tells no lies, and a real gap takes a minute. Here the guest and the time are played.
import { Code, createClient, createRouterTransport } from "@connectrpc/connect";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { GuestAgent } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { PathChangeKind } from "../gen/barista/types/v1alpha1/types_pb.js";
import { folderCalls } from "./folders.js";

const UNREACHABLE = { reason: ErrorReason.GUEST_UNREACHABLE };
const never = new Promise<never>(() => {});

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

/** Makes a call to a guest that serves only that one, and gives the first two replies. */
async function call(name: string, serve: unknown, request = {}) {
  const transport = createRouterTransport((to) => to.service(GuestAgent, { [name]: serve }));
  const client = createClient(GuestAgent, transport);
  const { signal } = new AbortController();
  const calls = folderCalls(async () => ({ client, closed: signal, close() {} }));
  async function replies() {
    const result = calls[name]({ path: "/d", depth: 2, recursive: true, ...request }, { signal });
    if (result instanceof Promise) return result;
    return [(await result.next()).value, (await result.next()).value];
  }
  return (await Promise.all([replies(), vi.advanceTimersByTimeAsync(3_600_000)]))[0];
}

const sends = (...replies: object[]) =>
  async function* () {
    yield* replies;
  };
const entry = (path: string, rest = {}) => ({ entries: [{ path: Buffer.from(path), ...rest }] });
const change = (path: string, kind: number = PathChangeKind.CREATED) => ({
  changes: [{ path: Buffer.from(path), kind }],
});

test.each(["", "..", "../a", "a/..", "/a", "a/", "./a", "a\0", "a".repeat(4096)])(
  "the path %#, which is not below the folder, fails a listing and a watch",
  async (path) => {
    await expect(call("listDirectory", sends(entry(path)))).rejects.toMatchObject(UNREACHABLE);
    await expect(call("watchPath", sends({}, change(path)))).rejects.toMatchObject(UNREACHABLE);
  },
);

test.each([
  ["listDirectory", "goes too deep", [entry("a/b/c")], {}],
  ["listDirectory", "sends an empty message", [{}], {}],
  ["listDirectory", "has a symlink to nothing", [entry("a", { mode: 0o120777 })], {}],
  ["listDirectory", "describes one path twice", [entry(""), entry("")], { itself: true }],
  ["listDirectory", "does not describe the path", [], { itself: true }],
  ["watchPath", "goes too deep", [{}, change("a/b")], { recursive: false }],
  ["watchPath", "skips its first message", [change("a"), change("a")], {}],
  ["watchPath", "repeats its first message", [{}, {}], {}],
  ["watchPath", "has an unknown kind", [{}, change("a", 99)], {}],
  ["watchPath", "ends in silence", [{}], {}],
])("%s fails if it %s", (name, _what, replies, request) =>
  expect(call(name, sends(...replies), request)).rejects.toMatchObject(UNREACHABLE),
);

test("an entry is passed on without what cannot be, or what a terminal would obey", async () => {
  const odd = { mode: 0xffff_ffff, owner: "a\x1bb", modifiedAt: { seconds: 2n ** 60n } };
  expect((await call("listDirectory", sends(entry("a/b", odd))))[0].entries).toMatchObject([
    { path: "/d/a/b", mode: 0o7777, owner: "a b", modifiedAt: undefined },
  ]);
});

test("a silent guest is given up on, except by a watch that is in place", async () => {
  async function* silent() {
    yield await never;
  }
  for (const name of ["listDirectory", "watchPath"]) {
    await expect(call(name, silent)).rejects.toMatchObject(UNREACHABLE);
  }
  for (const name of ["makeDirectory", "makeSymlink", "movePath", "removePath"]) {
    await expect(call(name, () => never)).rejects.toMatchObject(UNREACHABLE);
  }
  async function* quiet() {
    yield {};
    yield await new Promise((resolve) => setTimeout(resolve, 600_000, change("a")));
  }
  expect((await call("watchPath", quiet))[1].changes).toMatchObject([{ path: "/d/a" }]);
});

test("a removal that never finishes is ended", () =>
  expect(call("removePath", () => ({ unfinished: true }))).rejects.toMatchObject({
    code: Code.ResourceExhausted,
  }));
