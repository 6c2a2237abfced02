import { StringValueSchema } from "@bufbuild/protobuf/wkt";
import { pino } from "pino";
import { describe, expect, test } from "vitest";
import { flush, SimulatedClock } from "../../test/model/clock.js";
import { invalid } from "../core/errors.js";
import { ErrorReason, OperationState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Journal } from "../journal/journal.js";
import { openDatabase } from "../journal/schema.js";
import { directWriter } from "../journal/writer.js";
import { Engine } from "./engine.js";
import type { Submission, Verb } from "./verb.js";

type Toy = Verb<typeof StringValueSchema, string>;

/** An engine whose targets are words. Each step notes "KIND STEP TARGET", and waits while it is held. */
function toyWorld() {
  const db = openDatabase(":memory:");
  const clock = new SimulatedClock();
  const log: string[] = [];
  const held = new Map<string, () => void>();
  const failing = new Set<string>();
  const verbs: Toy[] = [];
  const targets = {
    open: (id: string) => id,
    precheck: (_: unknown, id: string) => async () => {
      if (failing.has(`precheck ${id}`)) throw invalid("It is out of reach.");
    },
    abandon: (_: unknown, { operation }) => void log.push(`abandon ${operation.instanceId}`),
  };
  function newEngine() {
    const journal = new Journal(db, directWriter(db), clock);
    return {
      journal,
      engine: new Engine({ journal, clock, log: pino({ enabled: false }), targets }),
    };
  }

  async function perform(what: string, signal?: AbortSignal): Promise<void> {
    log.push(what);
    if (held.has(what)) {
      await new Promise<void>((resolve, reject) => {
        held.set(what, resolve);
        signal?.addEventListener("abort", reject);
      });
    }
    if (failing.has(what)) throw invalid(`${what} has failed.`);
  }

  const world = {
    ...newEngine(),
    clock,
    log,
    failing,
    hold: (what: string) => held.set(what, () => {}),
    async release(what: string) {
      held.get(what)?.();
      held.delete(what);
      await flush();
    },
    verb(kind: string, steps: string[], rest: Partial<Toy> = {}): Toy {
      const verb: Toy = {
        kind,
        request: StringValueSchema,
        admit: ({ value }, admission) => admission.claim(value, value),
        steps: steps.map((name) => ({
          name,
          run: ({ target, signal }) => perform(`${kind} ${name} ${target}`, signal),
        })),
        undo: ({ target }) => perform(`undo ${kind} ${target}`),
        ...rest,
      };
      verbs.push(verb);
      return verb;
    },
    /** Submits, and lets all happen that can. */
    async submit(verb: Toy, value: string, submission?: Submission) {
      const operation = await world.engine.submit(verb, { value }, submission);
      await flush();
      return () => world.journal.read.operation(operation.opId).operation;
    },
    /** The old engine's steps wait for ever, as if it had died. */
    async restart() {
      held.clear();
      log.push("restart");
      Object.assign(world, newEngine());
      world.engine.recover(verbs);
      await flush();
    },
  };
  return world;
}

const DONE = { state: OperationState.DONE };
const BUSY = { reason: ErrorReason.CONCURRENT_OPERATION };
const failed = (text: string) => ({
  state: OperationState.FAILED,
  error: { message: expect.stringContaining(text) },
});

describe("an operation", () => {
  test("runs its planned steps in order, and does not keep its request", async () => {
    const { verb, submit, log, journal } = toyWorld();
    const paint = verb("paint", ["sand", "prime", "coat"]);
    paint.steps[1].isPlanned = ({ value }) => value !== "door";
    const operation = await submit(paint, "door");
    expect(log).toEqual(["paint sand door", "paint coat door"]);
    expect(operation()).toMatchObject({ ...DONE, steps: [{ done: true }, { done: true }] });
    expect(journal.read.operation(operation().opId).request).toHaveLength(0);
  });

  test("with nothing to do is DONE at once, even if its target is out of reach", async () => {
    const { verb, submit, log, failing } = toyWorld();
    failing.add("precheck door");
    const paint = verb("paint", ["coat"], {
      admit({ value }, admission) {
        admission.claim(value, value);
        admission.skip();
      },
    });
    expect((await submit(paint, "door"))()).toMatchObject({ ...DONE, steps: [] });
    expect(log).toEqual([]);
  });

  test("whose step fails is undone, and stores nothing of that step", async () => {
    const { verb, submit, log, journal } = toyWorld();
    const paint = verb("paint", ["sand", "coat"]);
    paint.steps[0].run = async (run) => {
      run.store((tx) => tx.putSetting("sanded", "yes"));
      throw invalid("There is no paper.");
    };
    expect((await submit(paint, "door"))()).toMatchObject(failed("no paper"));
    expect([log, journal.read.setting("sanded")]).toEqual([["undo paint door"], undefined]);
  });

  test("that cannot be undone abandons its target, and reports both failures", async () => {
    const { verb, submit, log, failing } = toyWorld();
    failing.add("paint coat door").add("undo paint door");
    expect((await submit(verb("paint", ["coat"]), "door"))()).toMatchObject({
      ...failed("paint coat door has failed"),
      degraded: "cleaning up failed too: undo paint door has failed.",
    });
    expect(log.at(-1)).toBe("abandon door");
  });

  test("that takes over fails the other, which is not undone", async () => {
    const { verb, submit, log, hold } = toyWorld();
    const burn = verb("burn", ["light"], {
      admit: ({ value }, admission) => void admission.takeOver(value, "It is being burnt."),
    });
    hold("paint sand door");
    const paint = await submit(verb("paint", ["sand", "coat"]), "door");
    expect((await submit(burn, "door"))()).toMatchObject(DONE);
    expect(paint()).toMatchObject(failed("being burnt"));
    expect(log).toEqual(["paint sand door", "burn light door"]);
  });
});

describe("an idempotency key", () => {
  test("gives the same operation to repeats, at once or after a restart", async () => {
    const { verb, submit, log, restart } = toyWorld();
    const paint = verb("paint", ["coat"]);
    const send = () => submit(paint, "door", { key: "k" });
    const all = await Promise.all([send(), send()]);
    await restart();
    all.push(await send());
    expect(new Set(all.map((it) => it().opId)).size).toBe(1);
    expect(log).toEqual(["paint coat door", "restart"]);
  });

  test("is refused for another request, or another verb", async () => {
    const { verb, submit } = toyWorld();
    const [paint, oil] = [verb("paint", ["coat"]), verb("oil", ["coat"])];
    await submit(paint, "door", { key: "k" });
    await expect(submit(paint, "gate", { key: "k" })).rejects.toThrow("a different request");
    await expect(submit(oil, "door", { key: "k" })).rejects.toThrow("a different request");
  });

  test("is left unused by a refusal", async () => {
    const { verb, submit, failing } = toyWorld();
    const paint = verb("paint", ["coat"]);
    failing.add("precheck door");
    await expect(submit(paint, "door", { key: "k" })).rejects.toThrow("out of reach");
    expect((await submit(paint, "gate", { key: "k" }))()).toMatchObject(DONE);
  });
});

describe("a busy target", () => {
  async function busyDoor() {
    const world = toyWorld();
    world.hold("paint coat door");
    const paint = await world.submit(world.verb("paint", ["coat"]), "door");
    const queue = (kind: string, submission: Submission = { queueMs: 1000 }) =>
      world.submit(world.verb(kind, ["it"]), "door", submission);
    return { ...world, paint, queue };
  }

  test("refuses a request that does not ask to wait, and holds up no other target", async () => {
    const { queue, paint, submit, verb } = await busyDoor();
    const message = expect.stringContaining(paint().opId);
    await expect(queue("oil", {})).rejects.toMatchObject({ ...BUSY, message });
    expect((await submit(verb("oil", ["it"]), "gate"))()).toMatchObject(DONE);
  });

  test("takes those that wait in the order in which they came", async () => {
    const { queue, release, log } = await busyDoor();
    const waiting = ["a", "b", "c"].map((kind) => queue(kind));
    await flush();
    await release("paint coat door");
    await Promise.all(waiting);
    expect(log.slice(1)).toEqual(["a it door", "b it door", "c it door"]);
  });

  test("lets no newcomer pass the queue in the moment at which it is free", async () => {
    const { queue, release, log, journal } = await busyDoor();
    const waiting = [queue("a"), queue("b")];
    await flush();
    journal.on("operation", ({ kind, state }) => {
      if (kind === "paint" && state === OperationState.DONE) waiting.push(queue("late"));
    });
    await release("paint coat door");
    await Promise.all(waiting);
    expect(log.slice(1)).toEqual(["a it door", "b it door", "late it door"]);
  });

  test("refuses each when its time is up, wherever it stands, and serves the rest", async () => {
    const { queue, release, clock, log } = await busyDoor();
    const outcomes = Promise.allSettled(
      [200, 5000, 100].map((queueMs) => queue(`${queueMs}`, { queueMs })),
    );
    await clock.advance(300);
    await release("paint coat door");
    expect(await outcomes).toMatchObject([
      { reason: BUSY },
      { status: "fulfilled" },
      { reason: BUSY },
    ]);
    expect(log.slice(1)).toEqual(["5000 it door"]);
  });

  test("forgets a request whose client has left", async () => {
    const { queue, release, log } = await busyDoor();
    const call = new AbortController();
    const left = queue("oil", { queueMs: 1000, signal: call.signal }).catch((reason) => reason);
    await flush();
    call.abort("gone");
    expect(await left).toBe("gone");
    await release("paint coat door");
    expect(log).toEqual(["paint coat door"]);
  });
});

describe("a request that needs another operation first", () => {
  function paintAfterSanding() {
    const world = toyWorld();
    const sand = world.verb("sand", ["it"], { finish: (_, tx) => tx.putSetting("sanded", "yes") });
    const paint = world.verb("paint", ["it"], {
      admit({ value }, admission) {
        admission.claim(value, value);
        if (!admission.tx.read.setting("sanded")) admission.runFirst(sand, { value });
      },
    });
    return { ...world, paint };
  }

  test("follows it, with nothing from the queue in between", async () => {
    const { paint, submit, verb, hold, release, log } = paintAfterSanding();
    hold("sand it door");
    const painting = submit(paint, "door");
    await flush();
    const oiling = submit(verb("oil", ["it"]), "door", { queueMs: 1000 });
    await flush();
    await release("sand it door");
    await Promise.all([painting, oiling]);
    expect(log).toEqual(["sand it door", "paint it door", "oil it door"]);
  });

  test("is refused with its failure", async () => {
    const { paint, submit, failing, journal } = paintAfterSanding();
    failing.add("sand it door");
    await expect(submit(paint, "door", { key: "k" })).rejects.toThrow("sand it door has failed");
    expect(journal.read.operationWithKey("k")).toBeUndefined();
  });
});

describe("after a restart, an operation", () => {
  test.each([
    ["sand", failed("restarted during the paint"), ["undo paint door"]],
    ["coat", failed("restarted during the paint"), ["undo paint door"]],
    ["dry", DONE, ["paint dry door"]],
  ])("that was in %s goes by its point of no return", async (step, outcome, rest) => {
    const { verb, submit, hold, restart, log } = toyWorld();
    hold(`paint ${step} door`);
    const paint = verb("paint", ["sand", "coat", "dry"], { pointOfNoReturn: "coat" });
    const operation = await submit(paint, "door");
    await restart();
    expect(operation()).toMatchObject(outcome);
    expect(log.slice(log.indexOf("restart") + 1)).toEqual(rest);
  });

  test("without such a point repeats its step, and no earlier one", async () => {
    const { verb, submit, hold, restart, log } = toyWorld();
    hold("paint coat door");
    await submit(verb("paint", ["sand", "coat"]), "door");
    await restart();
    expect(log).toEqual(["paint sand door", "paint coat door", "restart", "paint coat door"]);
  });

  test("that was being undone goes on with that, and keeps its error", async () => {
    const { verb, submit, hold, restart, log, failing } = toyWorld();
    failing.add("paint coat door");
    hold("undo paint door");
    const operation = await submit(verb("paint", ["coat"]), "door");
    await restart();
    expect(log.slice(-2)).toEqual(["restart", "undo paint door"]);
    expect(operation()).toMatchObject(failed("paint coat door has failed"));
  });
});

describe("a composite operation", () => {
  function renovation() {
    const world = toyWorld();
    const paint = world.verb("paint", ["it"]);
    const renovate = world.verb("renovate", [], { isComposite: true, admit() {}, undo: undefined });
    renovate.steps.push({
      name: "each",
      async run(run) {
        for (const value of ["door", "gate"])
          await world.engine.delegate(run, value, paint, { value });
      },
    });
    return Object.assign(world, { paint, begin: () => world.submit(renovate, "") });
  }

  test("finds its parts again after a restart, and begins none twice", async () => {
    const { begin, hold, restart, log } = renovation();
    hold("paint it gate");
    const operation = await begin();
    await restart();
    expect(log).toEqual(["paint it door", "paint it gate", "restart", "paint it gate"]);
    expect(operation()).toMatchObject(DONE);
    expect(operation().partIds).toHaveLength(2);
  });

  test("waits for a busy target", async () => {
    const { begin, hold, release, submit, verb, log } = renovation();
    hold("oil it door");
    await submit(verb("oil", ["it"]), "door");
    const operation = await begin();
    expect(log).toEqual(["oil it door"]);
    await release("oil it door");
    expect(operation()).toMatchObject(DONE);
  });

  test("fails with the error of a part, and names that part", async () => {
    const { begin, failing } = renovation();
    failing.add("paint it door");
    const operation = await begin();
    expect(operation()).toMatchObject({
      ...failed("door has failed"),
      partIds: [expect.any(String)],
    });
  });

  test("is left to the next node by one that stops, once the part in progress has ended", async () => {
    const { begin, hold, release, restart, engine, log } = renovation();
    hold("paint it door");
    const operation = await begin();
    const stopped = engine.stop().then(() => log.push("stopped"));
    await flush();
    expect(log).toEqual(["paint it door"]);
    await release("paint it door");
    await stopped;
    await restart();
    expect(log).toEqual(["paint it door", "stopped", "restart", "paint it gate"]);
    expect(operation()).toMatchObject(DONE);
  });
});

describe("a chore", () => {
  test("is left out while its target is busy", async () => {
    const { verb, submit, hold, engine, log } = toyWorld();
    hold("paint it door");
    await submit(verb("paint", ["it"]), "door");
    for (const id of ["door", "gate"]) await engine.unlessBusy(id, async () => void log.push(id));
    expect(log).toEqual(["paint it door", "gate"]);
  });

  test("is told of an operation, which waits until it has ended", async () => {
    const { verb, submit, engine, log, clock } = toyWorld();
    void engine.unlessBusy("door", async (signal) => {
      await clock.sleep(60_000, signal).catch(() => log.push("interrupted"));
      await clock.sleep(10);
      log.push("tidied");
    });
    await submit(verb("paint", ["it"]), "door");
    await clock.advance(20);
    expect(log).toEqual(["interrupted", "tidied", "paint it door"]);
  });
});
