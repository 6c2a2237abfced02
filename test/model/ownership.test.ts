// Three nodes wake, pause, upload, move and take one session through the real registry. etcd's calls are
// delayed and lost at random, and one that has failed may still take effect much later.
import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import type { KeyValues } from "../../src/fleet/etcd.js";
import { Registry } from "../../src/fleet/registry.js";
import { OwnershipSchema } from "../../src/gen/barista/fleet/v1/fleet_pb.js";
import { ErrorReason } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { etcdInMemory } from "./etcd.js";
import { Interleaving } from "./interleaving.js";
import { Random } from "./random.js";

const ID = "01ARZ3NDEKTSV4RRFFQ69G5FAV";
const NODES = ["a", "b", "c"];
const FIRST_SEED = Number(process.env.SEED ?? 1);
const LOST = new Error("The call was lost.");
const IN_THE_CLEAR = { seal: (_, bytes) => bytes, open: (_, bytes) => bytes };

function unreliableEtcd(random: Random, order: Interleaving): KeyValues {
  const etcd = etcdInMemory();
  async function call<T>(effect: () => Promise<T>): Promise<T> {
    const arriving = order.turn().then(effect);
    if (random.chance(0.15)) throw LOST;
    const result = await arriving;
    await order.turn();
    return result;
  }
  return {
    ...etcd,
    get: (keys) => call(() => etcd.get(keys)),
    commit: (conditions, changes) => call(() => etcd.commit(conditions, changes)),
  };
}

async function runHistory(seed: number, reached: Set<string>): Promise<void> {
  const random = new Random(seed);
  const order = new Interleaving(random);
  const etcd = unreliableEtcd(random, order);
  /** Each pause makes a new memory of the one that ran. The first is 0. */
  let [latest, isRunning] = [0, false];

  async function live(nodeId: string): Promise<void> {
    let registry = new Registry(etcd, IN_THE_CLEAR);
    let copy = nodeId === "a" ? { epoch: 0n, memory: 0, uploaded: -1, isBusy: false } : undefined;
    const describe = () =>
      copy &&
      create(OwnershipSchema, {
        instance: { spec: { instanceId: ID }, nodeId, executionEpoch: copy.epoch },
        head: String(copy.uploaded),
        isFree: !copy.isBusy && copy.uploaded === copy.memory,
      });
    const publish = (always?: boolean) => registry.publish(ID, describe, always);

    async function wake(own: typeof copy) {
      own.isBusy = true;
      await publish(true).catch((error) => {
        own.isBusy = false;
        throw error;
      });
      expect({ seed, isRunning, memory: own.memory }).toEqual({
        seed,
        isRunning: false,
        memory: latest,
      });
      isRunning = true;
      reached.add(`a wake in epoch ${own.epoch > 2n ? "3 or later" : own.epoch}`);
      await order.turn();
      [own.memory, own.isBusy, isRunning] = [++latest, false, false];
    }
    async function upload(own: typeof copy) {
      own.uploaded = own.memory;
      // An upload's entry is written in the background, beside whatever comes next.
      publish().catch(() => {});
    }
    async function handOver(own: typeof copy) {
      await upload(own);
      await publish();
      const known = await registry.read(ID);
      if (known.entry.instance.executionEpoch > own.epoch) return;
      if (await registry.transfer(known, random.pick(NODES), "its owner")) copy = undefined;
    }
    async function take() {
      const known = await registry.read(ID);
      if (!known) return;
      const { instance, isFree, head } = known.entry;
      if (instance.nodeId === nodeId && !copy)
        copy = {
          epoch: instance.executionEpoch,
          memory: Number(head),
          uploaded: Number(head),
          isBusy: false,
        };
      // Any node may think any other lost, at any time.
      else if (isFree && random.chance(0.5)) await registry.transfer(known, nodeId, "its freedom");
    }
    async function check(own: typeof copy) {
      const known = await registry.read(ID);
      await publish();
      expect(known?.entry.instance.executionEpoch ?? 0n, `seed ${seed}`).toBeLessThanOrEqual(
        own.epoch,
      );
    }
    const restart = async () => {
      registry = new Registry(etcd, IN_THE_CLEAR);
    };

    for (let step = 0; step < 40; step++) {
      const action = random.pick(
        copy ? [wake, wake, upload, upload, handOver, take, check, restart] : [take],
      );
      await order.turn();
      await action(copy).catch((error) => {
        if (error.reason !== ErrorReason.EPOCH_REVOKED)
          return error === LOST || Promise.reject(error);
        reached.add(`a ${action.name} is revoked`);
        copy = undefined;
      });
    }
  }
  await order.run(NODES.map(live));
}

test("every wake runs the latest memory, and none runs beside another", async () => {
  const reached = new Set<string>();
  for (let seed = FIRST_SEED; seed < FIRST_SEED + 300; seed++) await runHistory(seed, reached);
  expect([...reached]).toEqual(
    expect.arrayContaining(["a wake is revoked", "a wake in epoch 3 or later"]),
  );
});
