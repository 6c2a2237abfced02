import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { connect } from "node:http2";
import { connect as connectSocket } from "node:net";
import { create, toBinary } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { createWritableIterable, encodeEnvelope } from "@connectrpc/connect/protocol";
import { expect, onTestFinished, test } from "vitest";
import { NodeAgent, WriteFileRequestSchema } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { eventually, refusal } from "../support/driver.js";
import { chunkFrame, openFrame, readFile, writeFile } from "../support/files.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";

const node = await nodeForFile();
const image = await busyboxImage();
const id = await node.run(image, {
  process: { user: "app", workdir: "/home/app" },
  resources: { diskMib: 128n },
});

const sh = async (line: string) =>
  (await node.exec(id, ["sh", "-c", line], { user: "root" })).stdout.trim();
const text = async (path: string, range = {}) => String(await readFile(node, id, path, range));
const stat = (path: string) => node.api.statPath({ instanceId: id, path });
const drafts = (format = "%s") => sh(`stat -c ${format} /home/app/.barista-upload-*`);
const upload = (...frames: object[]) =>
  node.api.writeFile(
    (async function* () {
      yield* frames;
    })(),
  );

/** An upload of which the guest has written the first three bytes. */
async function beginUpload(path: string, mode = 0) {
  const frames = createWritableIterable<object>();
  const cancel = new AbortController();
  const result = node.api.writeFile(frames, { signal: cancel.signal });
  result.catch(() => {});
  void frames.write(openFrame(id, path, mode)).catch(() => {});
  void frames.write(chunkFrame("new")).catch(() => {});
  await eventually(async () => (await drafts()) === "3");
  return { frames, cancel, result };
}

/** An upload on a connection of its own, with the HTTP/2 stream in the test's hands. */
function rawUpload(...frames: object[]) {
  const socket = connectSocket(node.socket);
  const session = connect("http://node", { createConnection: () => socket }).on("error", () => {});
  onTestFinished(() => session.destroy());
  const stream = session.request({
    ":method": "POST",
    ":path": `/${NodeAgent.typeName}/WriteFile`,
    "content-type": "application/grpc",
  });
  for (const frame of frames) {
    const message = toBinary(WriteFileRequestSchema, create(WriteFileRequestSchema, frame));
    stream.write(encodeEnvelope(0, message));
  }
  return { socket, stream: stream.on("error", () => {}).resume() };
}

test("a large file goes in and comes out with every byte", async () => {
  const data = randomBytes((20 << 20) + 1);
  expect(await writeFile(node, id, "large", data)).toBe(data.length);
  expect(await sh("md5sum < large")).toContain(createHash("md5").update(data).digest("hex"));
  expect((await readFile(node, id, "/home/app/large")).equals(data)).toBe(true);
  await sh("rm large");
});

test("many transfers share one connection", async () => {
  const files = Array.from({ length: 48 }, () => randomBytes(600_000));
  await Promise.all(files.map((data, n) => writeFile(node, id, `/tmp/many-${n}`, data)));
  const copies = await Promise.all(files.map((_, n) => readFile(node, id, `/tmp/many-${n}`)));
  expect(Buffer.concat(copies).equals(Buffer.concat(files))).toBe(true);
  await sh("rm /tmp/many-*");
});

test("an empty file, a part of a file and a file of /proc are read", async () => {
  expect(await writeFile(node, id, "empty", "")).toBe(0);
  expect(await text("empty")).toBe("");
  await writeFile(node, id, "digits", "0123456789");
  expect(await text("digits", { offset: 7n })).toBe("789");
  expect(await text("digits", { offset: 2n, limit: 3n })).toBe("234");
  expect(await text("digits", { offset: 8n, limit: 2n ** 64n - 1n })).toBe("89");
  expect(await text("digits", { offset: 2n ** 64n - 1n })).toBe("");
  expect(await text("/proc/meminfo")).toContain("MemTotal");
});

test("a download that is not read holds the guest back, and lets go when it is cancelled", async () => {
  await sh("truncate -s 24M /tmp/unread");
  // A current gVisor does not let a command see what the agent's descriptors lead to. Its input
  // ends only once the agent has closed those that it needed for the start. Its watchdog opens files for a moment.
  const counts = "cat; for n in 1 2 3 4 5; do ls /proc/$PPID/fd | wc -l; done";
  const open = async () => Math.min(...(await sh(counts)).split("\n").map(Number));
  const usual = await open();
  const held = async () => String((await open()) - usual);
  const cancel = new AbortController();
  const chunks = node.api.readFile({ instanceId: id, path: "/tmp/unread" }, cancel);
  await chunks[Symbol.asyncIterator]().next();
  // A second download ends, and the first has still not got to the end of the file.
  await readFile(node, id, "/tmp/unread");
  expect(await held()).toBe("1");
  cancel.abort();
  await eventually(async () => (await held()) === "0");
});

test("a path is text, whatever it holds", async () => {
  const path = `-a b'"$(touch made)*\n☕`;
  await writeFile(node, id, path, "odd");
  expect(await text(`/home/app/${path}`)).toBe("odd");
  expect((await stat("made")).exists).toBe(false);
});

test("a new file is the workload's, and a replaced one keeps its owner and mode", async () => {
  await writeFile(node, id, "new", "1");
  await sh("echo > old; chown 7:8 old; chmod 750 old");
  await writeFile(node, id, "old", "2");
  expect(await sh("stat -c '%u:%g %a' new old")).toBe("1000:1000 644\n7:8 750");
});

test("a mode is set exactly, and applies from the first byte", async () => {
  for (const mode of [0o666, 0o4755, 0o400]) {
    await writeFile(node, id, "moded", "text", mode);
    expect((await stat("moded")).mode).toBe(mode);
  }
  await writeFile(node, id, "secret", "old", 0o644);
  const { frames, result } = await beginUpload("secret", 0o600);
  expect([await drafts("%a"), await text("secret")]).toEqual(["600", "old"]);
  frames.close();
  await result;
  expect([(await stat("secret")).mode, await text("secret")]).toEqual([0o600, "new"]);
});

test("a symlink is written through, also one that leads nowhere yet", async () => {
  await sh("mkdir deep; ln -s deep/target link");
  await writeFile(node, id, "link", "through");
  expect(await sh("readlink link; cat deep/target")).toBe("deep/target\nthrough");
});

test("StatPath describes a file and a folder, and a missing path is an answer", async () => {
  await sh("printf 12345 > dated; chmod 640 dated; touch -d '2020-01-01 00:00:00' dated");
  expect(await stat("dated")).toMatchObject({
    exists: true,
    isDir: false,
    sizeBytes: 5n,
    mode: 0o640,
    modifiedAt: { seconds: 1_577_836_800n },
  });
  expect(await stat("/tmp")).toMatchObject({ isDir: true, mode: 0o1777 });
  for (const path of ["/nowhere", "dated/below"]) expect((await stat(path)).exists).toBe(false);
});

test.each([
  ["/nowhere/file", Code.NotFound],
  ["/home", Code.FailedPrecondition],
  ["/dev/zero", Code.FailedPrecondition],
  ["/tmp/pipe", Code.FailedPrecondition],
  ["", Code.InvalidArgument],
  ["a\0b", Code.InvalidArgument],
])("the path %j is refused for reading and for writing", async (path, code) => {
  await sh("mkfifo /tmp/pipe");
  expect((await refusal(text(path))).code).toBe(code);
  expect((await refusal(writeFile(node, id, path, Buffer.alloc(8 << 20)))).code).toBe(code);
});

test("an upload that is refused half-way has its stream closed", async () => {
  const { stream } = rawUpload(openFrame(id, "/nowhere/file"));
  const closed = once(stream, "close");
  expect((await once(stream, "trailers"))[0]["grpc-status"]).toBe(String(Code.NotFound));
  await closed;
});

test("a wrong first frame, a second open and an empty frame are refused", async () => {
  await writeFile(node, id, "kept", "old");
  const begun = [openFrame(id, "kept"), chunkFrame("new")];
  for (const frames of [[], [chunkFrame("x")], [...begun, openFrame(id, "b")], [...begun, {}]]) {
    expect((await refusal(upload(...frames))).code).toBe(Code.InvalidArgument);
  }
  await eventually(async () => (await drafts()) === "");
  expect(await text("kept")).toBe("old");
});

test("an upload that is cancelled leaves the old file whole", async () => {
  await writeFile(node, id, "kept", "old");
  (await beginUpload("kept")).cancel.abort();
  await eventually(async () => (await drafts()) === "");
  expect(await text("kept")).toBe("old");
});

test.each([
  ["whose connection is lost", ({ socket }) => socket.destroy()],
  ["that is reset without an error", ({ stream }) => stream.destroy()],
  ["that ends within a frame", ({ stream }) => stream.end(Buffer.of(0, 0, 0, 0, 9, 1))],
])("an upload %s leaves the old file whole", async (_how, breakOff) => {
  await writeFile(node, id, "kept", "old");
  const raw = rawUpload(openFrame(id, "kept"), chunkFrame("new"));
  await eventually(async () => (await drafts()) === "3");
  breakOff(raw);
  await eventually(async () => (await drafts()) === "");
  expect(await text("kept")).toBe("old");
});

test("an upload that fills the disk says so, and leaves the old file whole", async () => {
  await writeFile(node, id, "kept", "old");
  await sh("dd if=/dev/zero of=filler bs=1M; truncate -s 100M filler");
  onTestFinished(async () => void (await sh("rm filler")));
  const { code } = await refusal(writeFile(node, id, "kept", Buffer.alloc(40 << 20)));
  expect([code, await drafts(), await text("kept")]).toEqual([Code.ResourceExhausted, "", "old"]);
});

test("a pause cuts an upload and leaves the old file, and files need a running instance", async () => {
  await writeFile(node, id, "kept", "old");
  const { result } = await beginUpload("kept");
  await node.pause(id, { requireMemory: true });
  expect(await refusal(result)).toMatchObject({
    code: Code.Unavailable,
    reason: "GUEST_UNREACHABLE",
  });
  for (const call of [() => text("kept"), () => stat("kept"), () => writeFile(node, id, "a", "")]) {
    expect(await refusal(call())).toMatchObject({
      code: Code.FailedPrecondition,
      reason: "GUEST_UNREACHABLE",
    });
  }
  await node.resume(id, { requireMemory: true });
  await eventually(async () => (await drafts()) === "");
  expect(await text("kept")).toBe("old");
  expect((await refusal(readFile(node, "nobody", "kept"))).code).toBe(Code.NotFound);
});
