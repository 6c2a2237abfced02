import { expect, test, vi } from "vitest";
import { MemoryDebt } from "./memory-debt.js";

function setUp() {
  const host = { owedBytes: 1000, isBusy: false };
  const freeMemory = vi.fn(async () => {});
  const sandboxes = {
    runtimeOf: () => ({ reviewMemoryLoan: async () => host.owedBytes }),
    channelTo: () => ({ client: { freeMemory } }),
  };
  const engine = { unlessBusy: async (_: string, chore: () => unknown) => host.isBusy || chore() };
  const record = {
    instance: { spec: { instanceId: "one", template: { oci: {} }, mounts: [] } },
    bootstrap: {},
  };
  const running = { record, background: { clock: { now: () => 0 } } };
  const debt = new MemoryDebt();
  /** Says whether the sandbox may still run after these ticks. */
  async function tick(count: number) {
    for (let n = 1; n < count; n++) await debt.collect({ sandboxes, engine }, running);
    return debt.collect({ sandboxes, engine }, running);
  }
  return { host, freeMemory, tick };
}

test("the guest is asked for what it owes after a moment, and is given a minute", async () => {
  const { freeMemory, tick } = setUp();
  await tick(2);
  expect(freeMemory).not.toHaveBeenCalled();
  expect(await tick(58)).toBe(true);
  expect(freeMemory).toHaveBeenLastCalledWith({ bytes: 1000n }, expect.anything());
  expect(await tick(2)).toBe(false);
});

test("a debt that is paid is forgotten", async () => {
  const { host, tick } = setUp();
  await tick(50);
  host.owedBytes = 0;
  await tick(1);
  host.owedBytes = 1000;
  expect(await tick(50)).toBe(true);
});

test("an operation neither uses up the guest's time nor renews it", async () => {
  const { host, tick } = setUp();
  await tick(50);
  host.isBusy = true;
  await tick(100);
  host.isBusy = false;
  expect(await tick(5)).toBe(true);
  expect(await tick(10)).toBe(false);
});
