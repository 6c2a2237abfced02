import { Code } from "@connectrpc/connect";
import { expect, onTestFinished, test } from "vitest";
import { type Event, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { eventually, key, refusal } from "../support/driver.js";
import { nodeForFile, nodeForTest } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import type { TestNode } from "../support/node.js";
import { SESSION } from "../support/session.js";

const node = await nodeForFile();
const image = await busyboxImage();
const { resources } = SESSION;

/** Resolves once the subscription is in place. Its events are read only when they are asked for. */
async function subscribe({ api }: TestNode, request = {}) {
  const leaving = new AbortController();
  onTestFinished(() => leaving.abort());
  let next: Promise<IteratorResult<Event>>;
  let events: AsyncIterator<Event>;
  await new Promise((onHeader, reject) => {
    events = api.watchEvents(request, { signal: leaving.signal, onHeader })[Symbol.asyncIterator]();
    next = events.next();
    next.catch(reject);
  });
  return async function readUntil(isLast: (event: Event) => boolean) {
    const read: Event[] = [];
    while (read.length === 0 || !isLast(read.at(-1))) {
      read.push((await (next ?? events.next())).value);
      next = undefined;
    }
    return read;
  };
}

const endOf =
  ({ opId }: { opId: string }) =>
  (event: Event) =>
    event.opId === opId && event.message === "done";
const cursorsOf = (events: Event[]) => events.map(({ cursor }) => Number(cursor));
const countingFrom = (first: number, events: Event[]) => events.map((_, n) => first + n);
const pull = (on: TestNode) => on.done(on.api.pullImage({ image, ...key() }));

/** What a watch from this cursor is refused with, if it is. */
const refusalAt = (on: TestNode, fromCursor: bigint) =>
  refusal(subscribe(on, { fromCursor }).then((readUntil) => readUntil(() => true)));

test("cursor 0 means from now on, and any other replays all that came after it", async () => {
  const live = await subscribe(node);
  const earlier = await live(endOf(await pull(node)));
  const tail = await subscribe(node);
  const isLast = endOf(await pull(node));

  const later = await live(isLast);
  expect(await tail(isLast)).toEqual(later);
  const replay = await subscribe(node, { fromCursor: earlier[0].cursor });
  expect(await replay(isLast)).toEqual([...earlier.slice(1), ...later]);
});

test("with many operations at once, a watch and a replay of several pages miss nothing", async () => {
  const live = await subscribe(node);
  const instanceIds = await Promise.all([1, 2, 3, 4].map(() => node.create(image, { resources })));
  // Destroying what is already gone is the cheapest operation that there is.
  const busy = instanceIds.map(async (id) => {
    for (let turn = 0; turn < 25; turn++) await node.destroy(id);
  });
  await Promise.all(busy);
  const isLast = endOf(await pull(node));

  const events = await live(isLast);
  expect(events.length).toBeGreaterThan(256);
  expect(cursorsOf(events)).toEqual(countingFrom(Number(events[0].cursor), events));
  const replay = await subscribe(node, { fromCursor: events[0].cursor });
  expect(await replay(isLast)).toEqual(events.slice(1));
});

test("a watch of one instance may begin before it exists, and shows no other", async () => {
  const spec = await node.spec(image, { resources });
  const readUntil = await subscribe(node, { instanceId: spec.instanceId.toLowerCase() });
  await node.create(image, { resources });
  const create = await node.done(node.api.createInstance({ spec, ...key() }));
  const events = await readUntil(endOf(create));
  expect(events[0].state).toBe(InstanceState.CREATING);
  expect(new Set(events.map(({ opId }) => opId))).toEqual(new Set([create.opId]));
});

test("a cursor beyond any that there can be is refused", async () => {
  expect(await refusalAt(node, 2n ** 64n - 1n)).toMatchObject({ reason: "INVALID_SPEC" });
});

test("old events are pruned, their cursors refused and never used again, and keys still replay", async () => {
  const brief = await nodeForTest({ args: ["--event-retention", "1s"] });
  const spec = await brief.spec(image, { resources });
  const quiet = await subscribe(brief, { instanceId: spec.instanceId });
  const live = await subscribe(brief);
  const request = { image, ...key() };
  const operation = await brief.done(brief.api.pullImage(request));
  const last = (await live(endOf(operation))).at(-1).cursor;

  const tooOld = { code: Code.FailedPrecondition, reason: "CURSOR_TOO_OLD" };
  expect(await eventually(() => refusalAt(brief, last - 1n).catch(() => false))).toMatchObject({
    ...tooOld,
    message: expect.stringContaining(`watch from cursor ${last}`),
  });
  // Pruning does not overtake a watch that has had nothing to show.
  const create = await brief.done(brief.api.createInstance({ spec, ...key() }));
  const created = await quiet(endOf(create));
  expect(cursorsOf(created)).toEqual(countingFrom(Number(last) + 1, created));

  const floor = created.at(-1).cursor;
  await eventually(() => refusalAt(brief, floor - 1n).catch(() => false));
  await brief.restart("SIGKILL", {});
  expect(await refusalAt(brief, floor - 1n)).toMatchObject(tooOld);
  expect(await brief.api.pullImage(request)).toEqual(operation);
  const watches = [await subscribe(brief), await subscribe(brief, { fromCursor: floor })];
  await pull(brief);
  for (const readUntil of watches) {
    expect(await readUntil(() => true)).toMatchObject([{ cursor: floor + 1n }]);
  }
});
