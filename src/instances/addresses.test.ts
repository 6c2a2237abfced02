import { beforeEach, expect, test } from "vitest";
import { resuming, type TestNode, testNode } from "../../test/model/test-node.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { sweep } from "../upkeep/sweep.js";

let node: TestNode;
let first: string;
/** Runs at the last of the 11 addresses of a /28, and may reach port 5432 of the host. */
let trusted: string;
let address: string;
beforeEach(async () => {
  node = await testNode();
  first = await node.run();
  for (let count = 0; count < 9; count++) await node.run();
  trusted = await node.run({ network: { allowHostPorts: [5432] } });
  address = addressOf(trusted);
});

const addressOf = (id: string) => node.read.instance(id).address;
const openings = () => Object.fromEntries(node.world.openings);
const EXHAUSTED = { reason: ErrorReason.RESOURCES_EXHAUSTED };

test("a full subnet refuses a start, and not a create", async () => {
  const id = await node.create();
  await expect(node.start(id)).rejects.toThrow("All 11 addresses of 10.0.0.0/28");
  expect(node.stateOf(id)).toBe("CREATED");
});

test.each(["start", "fork"])(
  "a %s takes a sleeper's address, without its openings",
  async (how) => {
    await node.pause(trusted);
    expect(openings()).toEqual({ [address]: [5432] });
    const id = how === "start" ? await node.run() : (await node.fork(first)).instanceId;
    expect([addressOf(id), addressOf(trusted), openings()]).toEqual([address, "", {}]);
    expect(await node.refusal("resumeInstance", resuming(trusted))).toMatch(/^RESOURCES_EXHAUSTED/);
  },
);

test("the sleeper wakes at another address, with its memory, and its openings follow it", async () => {
  await node.pause(trusted);
  await node.run();
  await node.stop(first);
  const next = addressOf(first);
  await node.resume(trusted, { requireMemory: true });
  expect([node.get(trusted).network.address, openings()]).toEqual([next, { [next]: [5432] }]);
});

test("nothing runs at a new address until the firewall has been changed, however many tries that takes", async () => {
  await node.pause(first);
  await node.run();
  await node.pause(trusted);
  await expect(node.whileBroken(/^firewall/, () => node.resume(first))).rejects.toThrow();
  expect([node.stateOf(first), addressOf(first)]).toEqual(["PAUSED", address]);
  await node.resume(first, { requireMemory: true });
  expect(openings()).toEqual({});
});

test("a sleeper keeps an address that a sibling is allowed to reach", async () => {
  await node.pause(first);
  await node.run({ network: { allowNets: [address] } });
  await node.pause(trusted);
  await expect(node.resume(first)).rejects.toMatchObject(EXHAUSTED);
  expect(addressOf(trusted)).toBe(address);
});

test("a wake at the old address leaves the firewall alone", async () => {
  await node.pause(trusted);
  await node.whileBroken(/^firewall/, () => node.resume(trusted));
  expect(addressOf(trusted)).toBe(address);
});

test("a sleeper whose sandbox would not go keeps its address, since the link is still there", async () => {
  await node.whileBroken(/^release/, () => node.attempt("pauseInstance", { instanceId: trusted }));
  expect(node.stateOf(trusted)).toBe("PAUSED");
  await expect(node.run()).rejects.toMatchObject(EXHAUSTED);
  await node.wait(sweep(node.parts));
  expect(addressOf(await node.run())).toBe(address);
});

test("a destroyed instance's record does not name the address that another then has", async () => {
  await node.destroy(trusted);
  expect([addressOf(await node.run()), addressOf(trusted), openings()]).toEqual([address, "", {}]);
});
