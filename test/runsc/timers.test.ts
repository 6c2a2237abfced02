import { readFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { findRunsc } from "../../src/runtimes/runsc/binary.js";
import { needsGuards } from "../../src/runtimes/runsc/legacy/guards.js";
import { isTorn } from "../../src/runtimes/runsc/torn-state.js";
import { nodeForFile } from "../support/fixtures.js";
import { runDirOf } from "../support/host.js";
import { pythonImage } from "../support/images.js";

const ROUNDS = Number(process.env.ROUNDS ?? 2);
/** Half-closed connections that time out over the next seconds, as closed ones do after a minute. */
const CLOSING = `
import os, resource, socket, time
resource.setrlimit(resource.RLIMIT_NOFILE, (8192, 8192))
server = socket.create_server(("127.0.0.1", 0))
pairs = [(socket.create_connection(server.getsockname()), server.accept()) for _ in range(1000)]
for n, (client, _) in enumerate(pairs):
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_LINGER2, 1 + n % 6)
    client.close()
    time.sleep(0.0005)
if os.fork() == 0:
    os.closerange(0, 3)
    time.sleep(600)
`;

const isOld = needsGuards((await findRunsc()).release);
const node = await nodeForFile();

test("saves succeed, and restore soundly, while TCP's timers remove connections", async () => {
  const id = await node.run(await pythonImage());
  for (let round = 0; round < ROUNDS; round++) {
    expect(await node.exec(id, ["python3", "-c", CLOSING])).toMatchObject({ code: 0 });
    await setTimeout(500);
    const { snapshotId } = await node.pause(id, { requireMemory: true });
    // Only some torn entries lead to a crash. Debian's gVisor saves no such table.
    const state = `${node.dataDir}/snapshots/${snapshotId}/memory/checkpoint.img`;
    if (!isOld) expect(isTorn(state)).toBe(false);
    expect((await node.resume(id, { requireMemory: true })).degraded).toBe("");
    // The other ends now send a packet for each connection, which would find any entry that is torn.
    await node.sh(id, "killall python3; sleep 0.5");
  }
  await node.checkpoint(id);
  const pid = readFileSync(`${runDirOf(id)}/sandbox.pid`, "utf8").trim();
  const cpusOf = (pid: string) =>
    /Cpus_allowed:.*/.exec(readFileSync(`/proc/${pid}/status`, "utf8"))[0];
  expect(cpusOf(pid)).toBe(cpusOf("self"));
});
