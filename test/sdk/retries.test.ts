import { Readable } from "node:stream";
import { afterEach, expect, test } from "vitest";
import { Barista, Code, EventType, InstanceState, OperationState } from "../../src/sdk/index.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { lossyLink } from "./lossy-link.js";

const node = await nodeForFile();
const image = await busyboxImage();

afterEach(() => node.destroyAll());

test("a call whose reply is lost has its effect once", async () => {
  const link = await lossyLink(node.socket);
  await using barista = new Barista({ node: link.socket });
  link.toLose.push("pull", "wait-until-ready");
  const box = await barista.run(image, { memMib: 128 });
  expect(await barista.list()).toHaveLength(1);

  link.toLose.push("checkpoint", "fork", "written");
  await box.checkpoint();
  expect(await box.snapshots()).toHaveLength(1);
  await box.fork();
  expect(await barista.list()).toHaveLength(2);
  const appended = await box.exec("echo written >>/tmp/log; cat /tmp/log");
  expect(appended.stdout).toBe("written\n");
  expect(link.toLose).toEqual([]);

  // A download is not taken up again, and its failure must not pass for the caller's own abort.
  link.toLose.push("written");
  await expect(box.files.readFile("/tmp/log")).rejects.toMatchObject({
    code: Code.Unavailable,
    message: expect.stringContaining("The connection to"),
  });
});

test("calls and events go on across a restart of the node", async () => {
  await using barista = new Barista({ node: node.socket });
  const box = await barista.run(image, { memMib: 128 });
  await using events = await box.events();

  await node.kill();
  const waiting = Promise.all([
    box.exec("echo ran"),
    box.files.writeFile("/tmp/file", Readable.from(["one ", "two"])),
    box.files.mkdir("/tmp/folder"),
  ]);
  await node.launch();
  expect(await waiting).toMatchObject([{ stdout: "ran\n" }, 7, true]);
  expect(String(await box.files.readFile("/tmp/file"))).toBe("one two");

  let restart: Promise<void> | undefined;
  function onProgress() {
    restart ??= node.restart("SIGKILL");
  }
  const stop = await box.stop({ graceSeconds: 0, onProgress });
  await restart;
  expect(stop.state).toBe(OperationState.DONE);

  const states: InstanceState[] = [];
  for await (const { type, state } of events) {
    if (type === EventType.STATE_CHANGED) states.push(state);
    if (state === InstanceState.STOPPED) break;
  }
  expect(states).toEqual([InstanceState.STOPPING, InstanceState.STOPPED]);
});

test("a caller's key makes a whole run repeatable, also by another client", async () => {
  const ids: string[] = [];
  for (const _ of [1, 2]) {
    await using barista = new Barista({ node: node.socket });
    ids.push((await barista.run(image, { memMib: 128, idempotencyKey: "job-17" })).id);
    expect(await barista.list()).toHaveLength(1);
  }
  expect(ids[1]).toBe(ids[0]);
});

test("the wait for a node that is away ends with the signal, or with the client's patience", async () => {
  await using patient = new Barista({ node: node.socket, retryTimeoutMs: Infinity });
  await using hasty = new Barista({ node: node.socket, retryTimeoutMs: 50 });
  await Promise.all([patient.info(), hasty.info()]);
  await node.kill();
  const aborted = patient.info({ signal: AbortSignal.timeout(50) });
  await expect(aborted).rejects.toMatchObject({ name: "BaristaError", code: Code.Canceled });
  await expect(hasty.info()).rejects.toMatchObject({ code: Code.Unavailable });
  await node.launch();
});
