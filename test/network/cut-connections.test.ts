// A connection that does not live through a save ends in an error, and never in a clean end of file.
import { PassThrough } from "node:stream";
import { afterAll, expect, test } from "vitest";
import { systemClock } from "../../src/core/clock.js";
import { WakeKind } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { Journal } from "../../src/journal/journal.js";
import { openDatabase } from "../../src/journal/schema.js";
import { directWriter } from "../../src/journal/writer.js";
import { findRunsc } from "../../src/runtimes/runsc/binary.js";
import { needsGuards } from "../../src/runtimes/runsc/legacy/guards.js";
import { eventually } from "../support/driver.js";
import { nodeForTest } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { runtimesThat } from "../support/matrix.js";
import { outsideHost } from "../support/outside-host.js";
import { onEachRuntime } from "../support/runtimes.js";
import { releases } from "../upgrade/releases.js";
import { ALL_FAILED, endsOf, silentServer, startReaders } from "./readers.js";
import {
  dial,
  enterOwnNamespaces,
  host,
  hostListener,
  loopbackResolver,
  resolves,
} from "./support.js";

const WITH_MEMORY = { requireMemory: true };

enterOwnNamespaces();
const outside = await outsideHost();
afterAll(outside.close);
const isOldGvisor = needsGuards((await findRunsc()).release);

onEachRuntime(({ node, runtime }) => {
  const cutsAtEverySave = runtime === "runsc" && isOldGvisor;

  async function expectAllOpen(id: string) {
    const size = async () => Number(await node.sh(id, "wc -c </tmp/got-download"));
    const before = await size();
    await eventually(async () => (await size()) > before + 100);
    expect(await node.sh(id, "cat /tmp/ends")).toBe("");
  }

  async function runReaders(...hostPorts: number[]) {
    await node.destroyAll();
    const server = await silentServer();
    const allowHostPorts = [server.port, ...hostPorts];
    const id = await node.run(await busyboxImage(), { network: { allowHostPorts } });
    return { id, server, upload: await startReaders(node, id, outside.address, server.port) };
  }

  test("a pause gives each reader an error, and the host's end too", async () => {
    const { id, upload } = await runReaders();
    const late = "touch began; until [ -e go ]; do sleep 0.1; done; cat >all; echo $? >code";
    const start = `setsid nc ${outside.address} 80 -e sh -c '${late}' >/dev/null 2>&1 </dev/null &`;
    await node.sh(id, `cd /tmp; ${start} until [ -e began ]; do sleep 0.05; done`);
    await node.pause(id, WITH_MEMORY);
    await node.resume(id, WITH_MEMORY);
    expect(await endsOf(node, id)).toEqual(ALL_FAILED);
    upload.write("x");
    await eventually(() => upload.errored);

    // What had arrived in full and was not read yet is either whole or an error.
    const read = "cd /tmp; touch go; until [ -s code ]; do sleep 0.05; done; cat code all";
    expect([`0\n${outside.gateway}`, "1"]).toContain(await node.sh(id, read));
  });

  test("so does a pause that is woken from standby", async () => {
    const { id, upload } = await runReaders();
    await node.pause(id, { standbySeconds: 3600 });
    expect((await node.resume(id)).wakeKind).toBe(WakeKind.STANDBY);
    expect(await endsOf(node, id)).toEqual(ALL_FAILED);
    upload.write("x");
    await eventually(() => upload.errored);
  });

  test("a terminal's own stream goes on through a checkpoint, and is not left attached in a fork", async () => {
    const instanceId = await node.run(await busyboxImage());
    const input = new PassThrough({ objectMode: true });
    const type = (line: string) =>
      input.write({ frame: { case: "stdin", value: Buffer.from(line) } });
    input.write({ frame: { case: "start", value: { instanceId, cmd: ["sh"], pty: true } } });
    const frames = node.api.exec(input)[Symbol.asyncIterator]();
    let screen = "";
    async function untilShown(text: string) {
      while (!screen.includes(text)) {
        const { frame } = (await frames.next()).value;
        if (frame.case === "stdout") screen += Buffer.from(frame.value);
      }
    }
    type("n=6; echo before $((n * 7))\n");
    await untilShown("before 42");
    // Output that is still unread at a cut must not hide the cut's status.
    type("echo unread; touch /echoed\n");
    await node.sh(instanceId, "until [ -e /echoed ]; do sleep 0.05; done");

    const snapshotId = await node.snapshot(instanceId);
    if (cutsAtEverySave) {
      await expect(untilShown("after 54")).rejects.toThrow("The stream was cut");
    } else {
      type("echo after $((n * 9))\n");
      await untilShown("after 54");
    }

    const fork = { instanceId: (await node.fork(snapshotId, WITH_MEMORY)).instanceId };
    await eventually(async () => {
      const { processes } = await node.api.listProcesses(fork);
      return processes.length > 0 && processes.every(({ clients }) => clients === 0);
    });
    await node.destroy(instanceId);
  });

  test("pauses in quick succession, and a restart between, leave no reader waiting", async () => {
    const { id } = await runReaders();
    await node.pause(id, WITH_MEMORY);
    await node.restart();
    for (let round = 0; round < 2; round++) {
      await node.resume(id, WITH_MEMORY);
      await node.pause(id, WITH_MEMORY);
    }
    await node.resume(id, WITH_MEMORY);
    expect(await endsOf(node, id)).toEqual(ALL_FAILED);
  });

  test("a pause that fails keeps the connections, or gives errors", async () => {
    const { id } = await runReaders();
    const snapshots = `${node.dataDir}/snapshots`;
    host(`mkdir -p ${snapshots}; mount -t tmpfs -o size=256k full ${snapshots}`);
    const failed = node.pause(id, WITH_MEMORY).finally(() => host(`umount --lazy ${snapshots}`));
    await expect(failed).rejects.toThrow("failed at save");
    if (cutsAtEverySave) expect(await endsOf(node, id)).toEqual(ALL_FAILED);
    else await expectAllOpen(id);
  });

  test("a fork and a rollback get errors, while a checkpoint keeps the connections or fails them", async () => {
    const { id, server, upload } = await runReaders();
    const snapshotId = await node.snapshot(id);
    const { instanceId: fork } = await node.fork(snapshotId, WITH_MEMORY);
    expect(await endsOf(node, fork)).toEqual(ALL_FAILED);

    if (cutsAtEverySave) {
      expect(await endsOf(node, id)).toEqual(ALL_FAILED);
    } else {
      await expectAllOpen(id);
      upload.end("up");
      server.sockets[0].end("down");
      expect(await endsOf(node, id, 2)).toEqual(["fromHost=0", "upload=0"]);
      expect(await node.sh(id, "cat /tmp/got-upload /tmp/got-fromHost")).toBe("updown");
    }

    await node.pause(id, WITH_MEMORY);
    await node.resumeSnapshot(snapshotId, WITH_MEMORY);
    expect(await endsOf(node, id)).toEqual(ALL_FAILED);
  });

  test("memory runs under another subnet, where its readers get errors and its network works", async () => {
    await loopbackResolver("127.0.0.1");
    const port = await hostListener("127.0.0.1");
    const { id } = await runReaders(port);
    await node.sh(
      id,
      `setsid sh -c 'while :; do nc -ll -p 80 -e echo guest; done' >/dev/null 2>&1 </dev/null &`,
    );
    await node.pause(id, WITH_MEMORY);
    await node.kill();

    node.subnet = "10.99.32.0/20";
    const address = "10.99.45.67";
    const db = openDatabase(`${node.dataDir}/journal.db`);
    await new Journal(db, directWriter(db), systemClock).commit((tx) => {
      tx.putSetting("subnet", node.subnet);
      tx.edit(id).address = address;
    });
    db.close();
    await node.launch();
    await node.resume(id, WITH_MEMORY);

    expect(await endsOf(node, id)).toEqual(ALL_FAILED);
    expect((await node.get(id)).network.address).toBe(address);
    expect(await resolves(node, id)).toBe(true);
    expect(await dial(node, id, "host.barista.internal", port)).toBe("host");
    expect(await dial(node, id, outside.address)).toBe(outside.gateway);
    expect(host(`busybox nc -w 9 ${address} 80`)).toBe("guest\n");
    await node.destroy(id);
  });
}, runtimesThat("nodeNetwork"));

test("a pause gives errors to the readers in a sandbox that the first release booted", async () => {
  const node = await nodeForTest({ cli: `${releases()[0].dir}/dist/cli/main.js` });
  const { port } = await silentServer();
  const id = await node.run(await busyboxImage(), { network: { allowHostPorts: [port] } });
  await startReaders(node, id, outside.address, port);
  await node.restart("SIGTERM", {});
  expect(await node.sh(id, "cat /tmp/ends")).toBe("");
  await node.pause(id, WITH_MEMORY);
  await node.resume(id, WITH_MEMORY);
  expect(await endsOf(node, id)).toEqual(ALL_FAILED);
});
