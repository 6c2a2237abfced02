// Spare launchers lie below Contract B, so they have a small model of their own: a host on which every
// call takes a random time and may fail, and on which launchers and nodes die.
import { expect, onTestFinished, test, vi } from "vitest";
import { MOST_SPARES, SpareLaunchers } from "../../src/runtimes/runsc/spare-launchers.js";
import { Random } from "./random.js";

const KINDS = Array.from({ length: MOST_SPARES + 2 }, (_, cpus) => ({ cpus }));
const FIRST_SEED = Number(process.env.SEED ?? 1);

async function runHistory(random: Random, reach: (name: string) => void) {
  /** By name: the kind, whose it is, and how to kill it. */
  const places = new Map();
  const faults: string[] = [];
  let [count, life, failureRate] = [0, 0, 0.05];

  function startNode() {
    const own = ++life;
    /** The calls of a node that has died have no effect, and never return. */
    async function call(effect) {
      const wait = async () => {
        await new Promise((resolve) => setTimeout(resolve, random.below(40)));
        if (life !== own) await new Promise(() => {});
      };
      await wait();
      const result = effect();
      await wait();
      if (random.chance(failureRate)) throw new Error("The host has failed.");
      return result;
    }
    const names = (isWanted) => [...places].filter(([, it]) => isWanted(it)).map(([name]) => name);
    return new SpareLaunchers({
      paths: {
        newLauncherName: () => `launcher-${count++}`,
        launcherNames: () => call(() => names(() => true)),
        assignedNames: () => call(() => new Set(names((it) => it.owner))),
        assign(name, owner) {
          const place = places.get(name);
          if (!place || place.owner || place.life !== own) faults.push(`${name} is not free.`);
          else place.owner = owner;
        },
      },
      start: (name, kind) =>
        call(() => {
          const place = { life: own };
          places.set(name, place);
          const ended = new Promise((resolve) => Object.assign(place, { kill: resolve }));
          return { name, kind, ended, close: place.kill };
        }),
      remove: (name) =>
        call(() => {
          const place = places.get(name);
          if (place?.owner) faults.push(`${name} is removed from under an instance.`);
          if (place?.life < own) reach("an earlier node's spare is removed");
          places.delete(name);
        }),
    });
  }

  let spares = startNode();
  async function take() {
    const [kind, firstNew] = [random.pick(KINDS), count];
    const launcher = await spares.take(kind, "an instance");
    if (launcher.kind !== kind) faults.push(`${launcher.name} is of the wrong kind.`);
    reach(Number(launcher.name.split("-")[1]) < firstNew ? "a spare is taken" : "none fits");
  }
  const randomPlace = () => random.pick([...places]) ?? [];
  const actions = [
    [8, () => spares.want(random.pick(KINDS))],
    [4, take],
    [4, () => spares.tidy()],
    [2, () => randomPlace()[1]?.kill()],
    [1, () => (spares = startNode())],
  ] as const;
  for (let step = 0; step < 60; step++) {
    void Promise.resolve(random.weighted(actions)()).catch(() => {});
    await vi.advanceTimersByTimeAsync(random.pick([0, 10, 50, 400]));
  }

  failureRate = 0;
  async function unownedAfter(work) {
    await Promise.all([work(), vi.runAllTimersAsync()]);
    return [...places.values()].filter(({ owner }) => !owner).length;
  }
  await vi.runAllTimersAsync();
  const kept = await unownedAfter(() => spares.tidy());
  if (kept > MOST_SPARES) faults.push(`${kept} spares are kept.`);
  if (kept === MOST_SPARES) reach("the most spares are kept");
  if ((await unownedAfter(() => spares.close())) > 0) faults.push("A spare outlives its node.");
  return faults;
}

test("a spare goes to one instance, is never taken from it, and is bounded and removed", async () => {
  vi.useFakeTimers({ toFake: ["setTimeout", "clearTimeout"] });
  onTestFinished(() => void vi.useRealTimers());
  const reached = new Set();
  for (let seed = FIRST_SEED; seed < FIRST_SEED + 100; seed++) {
    expect(await runHistory(new Random(seed), (it) => reached.add(it)), `SEED=${seed}`).toEqual([]);
  }
  expect([...reached].sort()).toEqual([
    "a spare is taken",
    "an earlier node's spare is removed",
    "none fits",
    "the most spares are kept",
  ]);
});
