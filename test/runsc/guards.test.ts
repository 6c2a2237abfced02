// Each test meets one fault of gVisor 20240729, and fails there if its guard is taken out. A current
// gVisor has to pass them unaided.
import { afterAll, afterEach, expect, test } from "vitest";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { outsideHost } from "../support/outside-host.js";
import { runServer } from "../support/workload.js";

const node = await nodeForFile();
const outside = await outsideHost();
afterAll(outside.close);
afterEach(() => node.destroyAll());

async function cycle(id) {
  await node.pause(id, { requireMemory: true });
  expect((await node.resume(id, { requireMemory: true })).degraded).toBe("");
}

async function expectHealthy(ask) {
  for (const host of ["127.0.0.1", outside.address]) expect(await ask(`echo?${host}`)).toBe(true);
  expect(await ask("turns")).toBeLessThan(100);
}

test("a sandbox has a network of its own, also on kernels from 6.11", async () => {
  const { ask } = await runServer(node);
  expect(await ask(`echo?${outside.address}`)).toBe(true);
});

test("connections that were closed before a pause do not haunt the event loop after it", async () => {
  const { id, ask } = await runServer(node);
  for (let round = 0; round < 10; round++) {
    await Promise.all(Array.from({ length: 5 }, () => ask("echo?127.0.0.1")));
    await cycle(id);
    await expectHealthy(ask);
  }
});

test("outside connections that are open or half closed at a pause leave the event loop sound", async () => {
  const { id, ask } = await runServer(node);
  for (let round = 0; round < 6; round++) {
    for (let n = 0; n < 4; n++) await ask(`hold?${outside.address}:8`);
    await ask("halfClose");
    await cycle(id);
    await expectHealthy(ask);
    // The workload learns that all of them are gone.
    await eventually(async () => (await ask("state")).ended === 4 * (round + 1));
  }
});

test("a pause waits out a loopback connection in mid-handshake", async () => {
  const { id, ask } = await runServer(node);
  // This listener never accepts, so once its queue is full the handshakes hang.
  const listener = `require("net").createServer().listen({ port: 9, host: "127.0.0.1", backlog: 1 }, () => {
    require("fs").writeFileSync("/tmp/stuck", ""); Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0) })`;
  await node.sh(
    id,
    `node -e '${listener}' >/dev/null 2>&1 & until [ -e /tmp/stuck ]; do sleep 0.05; done`,
  );
  for (let n = 0; n < 30; n++) await ask("hold?127.0.0.1:9");
  expect(await ask("connecting")).toBeGreaterThan(0);

  await ask("dropLater?1500");
  await cycle(id);
  await expectHealthy(ask);
});

test("an outside connection that gets no answer does not prevent a pause", async () => {
  const { id, ask } = await runServer(node);
  await ask(`hold?${outside.address}:9`);
  expect(await ask("connecting")).toBeGreaterThan(0);
  await cycle(id);
  await expectHealthy(ask);
});
