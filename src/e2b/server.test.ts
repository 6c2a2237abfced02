// What is too slow in real sandboxes, or needs a race or a guest that lies. Here the node is played.
import { once } from "node:events";
import { createServer } from "node:http";
import { setTimeout } from "node:timers/promises";
import { getSignature } from "e2b";
import { expect, onTestFinished, test, vi } from "vitest";
import { BaristaError } from "../core/errors.js";
import { isUlid, newId } from "../core/ids.js";
import {
  ErrorReason,
  InstanceState,
  OperationState,
  SnapshotKind,
  SnapshotOrigin,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { accessTokens } from "./access-tokens.js";
import { LABELS } from "./sandbox.js";
import { e2bHandler } from "./server.js";

const apiKey = "e2b_00";
const tokens = { of: accessTokens(apiKey, "", () => "default") };
const FORM = { "content-type": "multipart/form-data; boundary=x" };

function sandbox(instanceId: string) {
  const labels = { [LABELS.sandbox]: instanceId.toLowerCase() };
  return { spec: { instanceId, labels }, state: InstanceState.RUNNING };
}

/** Serves the adapter over a node that has these calls, and gives a way to ask one sandbox. */
async function serve(calls: object) {
  const node = {
    getInstance: async ({ instanceId }) => sandbox(instanceId),
    getUser: async () => ({ user: "0", name: "root", home: "/root" }),
    makeDirectory: async () => ({}),
    ...calls,
  };
  const endpoints = { origin: new URL("http://localhost"), tokenOf: () => "" };
  const connection = { rpc: node, queueing: {} };
  const signIn = (key) => (key === apiKey ? { connection } : undefined);
  const handler = e2bHandler(
    { connection, endpoints, tokenOf: tokens.of, secret: "secret", signIn },
    new AbortController().signal,
  );
  const server = createServer(handler).listen(0, "127.0.0.1");
  await once(server, "listening");
  onTestFinished(() => server.close().closeAllConnections());
  const url = `http://127.0.0.1:${server.address().port}`;
  const id = newId();
  const access = {
    "x-api-key": apiKey,
    "e2b-sandbox-id": id,
    "x-access-token": tokens.of(id),
  };
  async function post(path: string, body, headers = { "content-type": "application/json" }) {
    const options = { method: "POST", body, headers: { ...access, ...headers }, duplex: "half" };
    return (await fetch(url + path, options)).json();
  }
  return { url, id, post };
}

const part = (content: string) =>
  `--x\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n${content}\r\n`;

async function takeFile(frames: AsyncIterable<unknown>) {
  for await (const _ of frames);
}

test("strangers' signatures do not make the node list its sandboxes again and again", async () => {
  vi.useFakeTimers({ toFake: ["Date"] });
  onTestFinished(() => void vi.useRealTimers());
  const instances = Array.from({ length: 1000 }, () => sandbox(newId()));
  const listInstances = vi.fn(async () => ({ instances }));
  async function* readFile({ instanceId }) {
    yield { data: Buffer.from(instanceId) };
  }
  const { url } = await serve({ listInstances, readFile });
  async function read(envdAccessToken: string) {
    const { signature } = await getSignature({ path: "/a", operation: "read", envdAccessToken });
    return fetch(`${url}/files?${new URLSearchParams({ path: "/a", signature })}`);
  }
  const refused = await Promise.all(Array.from({ length: 20 }, (_, at) => read(`wrong ${at}`)));
  expect(refused.map(({ status }) => status)).toEqual(Array(20).fill(401));
  const id = instances[999].spec.instanceId.toLowerCase();
  expect(await (await read(tokens.of(id))).text()).toBe(id);
  expect(listInstances).toHaveBeenCalledOnce();
});

test("a form of small files is read no faster than its files are written", async () => {
  const wholeBytes = 100 << 20;
  let sentBytes = 0;
  async function* form() {
    const chunk = Buffer.from(part("a".repeat(10_000)).repeat(10));
    for (; sentBytes < wholeBytes; sentBytes += chunk.length) yield chunk;
  }
  const writeFile = vi.fn(() => new Promise(() => {}));
  const { post } = await serve({ writeFile });
  post("/files", form(), FORM).catch(() => {});
  await vi.waitUntil(() => writeFile.mock.calls.length > 0, { timeout: 30_000 });
  for (let before = -1; before < sentBytes; await setTimeout(200)) before = sentBytes;
  // The sockets' own buffers take some.
  expect(sentBytes).toBeLessThan(wholeBytes / 2);
});

test("a write takes 10,000 files, and refuses the next", async () => {
  let count = 0;
  const { post } = await serve({ writeFile: (frames) => takeFile(frames).then(() => count++) });
  expect(await post("/files", `${part("a").repeat(10_001)}--x--`, FORM)).toMatchObject({
    code: 400,
    message: expect.stringContaining("at most 10000"),
  });
  expect(count).toBe(10_000);
});

/** Lists a folder that holds copies of one entry, and gives their count or the refusal. */
async function list(entry: object, count: number) {
  const whole = { path: "/d/a", mode: 0, symlinkTarget: "", attributes: {}, ...entry };
  async function* listDirectory() {
    for (let left = count; left > 0; left -= 1000) {
      yield { entries: Array(Math.min(left, 1000)).fill(whole) };
    }
  }
  const { post } = await serve({ listDirectory });
  const { entries, message } = await post("/filesystem.Filesystem/ListDir", '{"path":"/d"}');
  return entries?.length ?? message;
}

test("a listing has at most 50,000 entries", async () => {
  expect(await list({}, 50_000)).toBe(50_000);
  expect(await list({}, 50_001)).toMatch(/more than 50000 entries/);
});

test.for([
  { path: "a".repeat(4000) },
  { symlinkTarget: "a".repeat(4000) },
  { attributes: { a: "a".repeat(4000) } },
])("a listing of fewer entries is refused if they are long (%#)", async (entry) => {
  expect(await list(entry, 5000)).toMatch(/16 MiB/);
});

test("a list of commands is refused before it grows without bound", async () => {
  const note = JSON.stringify({ config: { cmd: "a".repeat(200_000) } });
  const all = Array.from({ length: 100 }, (_, at) => ({ pid: at + 1 }));
  const listProcesses = async ({ pid }) => ({ processes: pid ? [{ pid, note }] : all });
  const { post } = await serve({ listProcesses });
  expect((await post("/process.Process/List", "{}")).message).toMatch(/16 MiB/);
});

const cut = () => new BaristaError(ErrorReason.GUEST_UNREACHABLE, "The stream was cut.");

test("a call that only looks is made again when a snapshot has cut it", async () => {
  const cutOnce = (call) =>
    vi.fn(call).mockImplementationOnce(() => {
      throw cut();
    });
  const { post } = await serve({
    getUser: cutOnce(async () => ({ home: "/root" })),
    listProcesses: cutOnce(async () => ({ processes: [] })),
    listDirectory: cutOnce(async function* () {
      yield { entries: [{ path: "/root/a", mode: 0, symlinkTarget: "", attributes: {} }] };
    }),
  });
  expect(await post("/filesystem.Filesystem/Stat", "{}")).toMatchObject({ entry: { name: "a" } });
  expect(await post("/process.Process/List", "{}")).toEqual({});
});

/** Serves a sandbox that is killed during the call with this name. */
function serveKilledDuring(call: string, error: Error) {
  let state = InstanceState.RUNNING;
  return serve({
    getInstance: async ({ instanceId }) => ({ ...sandbox(instanceId), state }),
    async [call]() {
      state = InstanceState.DESTROYED;
      throw error;
    },
  });
}

test("a file transfer that a kill cuts fails in the words that the SDKs look for", async () => {
  const { post } = await serveKilledDuring("writeFile", cut());
  expect(await post("/files?path=a", "")).toMatchObject({
    code: 502,
    message: expect.stringContaining("was not found"),
  });
});

test("a change that a kill overtakes finds no sandbox", async () => {
  const { id, post } = await serveKilledDuring("updateInstance", new Error("It is DESTROYED."));
  expect(await post(`/sandboxes/${id}/pause`, "{}")).toMatchObject({ code: 404 });
});

test("a connect during a pause waits for it, and then requires the memory that it kept", async () => {
  const snapshots: object[] = [];
  const resumeInstance = vi.fn(async () => ({ state: OperationState.DONE }));
  const { id, post } = await serve({
    getInstance: async ({ instanceId }) => ({
      ...sandbox(instanceId),
      state: InstanceState.PAUSING,
    }),
    async waitUntilReady() {
      snapshots.push({ origin: SnapshotOrigin.PAUSE, kind: SnapshotKind.MEMORY_AND_DISK });
      throw new BaristaError(ErrorReason.NOT_READY, "It is PAUSED.");
    },
    listSnapshots: async () => ({ snapshots }),
    resumeInstance,
    updateInstance: async () => ({}),
  });
  expect(await post(`/v2/sandboxes/${id}/connect`, "")).toMatchObject({
    sandboxID: id.toLowerCase(),
  });
  expect(resumeInstance.mock.calls).toMatchObject([[{ requireMemory: true }, {}]]);
});

test("a snapshot cannot take the name of an operator's snapshot or instance", async () => {
  const createTemplate = vi.fn(async () => ({ state: OperationState.DONE }));
  const { id, post } = await serve({
    async getInstance({ instanceId }) {
      if (instanceId === "box" || isUlid(instanceId)) return sandbox(instanceId);
      throw new BaristaError(ErrorReason.INSTANCE_NOT_FOUND, "There is none.");
    },
    listTemplates: async () => ({ templates: [] }),
    listSnapshots: async () => ({ snapshots: [{ name: "warm" }] }),
    createTemplate,
  });
  const snapshot = (name: string) => post(`/sandboxes/${id}/snapshots`, JSON.stringify({ name }));
  for (const name of ["Warm", "box"]) expect(await snapshot(name)).toMatchObject({ code: 409 });
  expect(createTemplate).not.toHaveBeenCalled();
  for (const name of ["free", id]) await snapshot(name);
  expect(createTemplate).toHaveBeenCalledTimes(2);
});

test("a body without a length is read, up to the limit", async () => {
  async function* chunks(text: string) {
    yield Buffer.from(text);
  }
  const { post } = await serve({});
  expect((await post("/sandboxes", chunks('{"templateID":7}'))).message).toMatch(/^"templateID"/);
  expect(await post("/sandboxes", chunks(" ".repeat(2 << 20)))).toMatchObject({
    code: 400,
    message: expect.stringContaining("Send less"),
  });
});

test.for(["/v2/sandboxes/a/other", "/other", "/v1/teams", "/volumecontent/a/other"])(
  "POST %s is not served, and says so in E2B's form",
  async (path) => {
    expect(await (await serve({})).post(path, "")).toMatchObject({ code: 501 });
  },
);
