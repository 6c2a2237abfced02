import { Code } from "@connectrpc/connect";
import { beforeEach, expect, test } from "vitest";
import { type TestNode, testNode } from "../../test/model/test-node.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";

let node: TestNode;
beforeEach(async () => {
  node = await testNode();
});

/** Creates an instance with each set of labels, in falling order of their ids. */
async function createAll(...labelSets: object[]) {
  const requests = labelSets.map((labels) => node.newInstance({ labels }));
  for (const request of requests.toReversed()) await node.done("createInstance", request);
  return requests.map(({ spec }) => spec.instanceId);
}

async function instancePage(request: object) {
  const { instances, nextPageToken } = await node.call("listInstances", request);
  return { ids: instances.map(({ spec }) => spec.instanceId), nextPageToken };
}

async function snapshotPage(request: object) {
  const { snapshots, nextPageToken } = await node.call("listSnapshots", request);
  return { ids: snapshots.map(({ snapshotId }) => snapshotId), nextPageToken };
}

async function pages(read: typeof instancePage, request: object) {
  const { ids, nextPageToken: pageToken } = await read(request);
  return [ids, ...(pageToken ? await pages(read, { ...request, pageToken }) : [])];
}

test("instances come in full pages, in the order of their ids, whatever a filter leaves out", async () => {
  const picked = { group: "a", pick: "y" };
  const all = await createAll(picked, { group: "a" }, { pick: "y" }, picked, {}, picked);
  const list = (request: object) => pages(instancePage, request);

  expect(await list({})).toEqual([all]);
  expect(await list({ pageSize: 2 ** 32 - 1 })).toEqual([all]);
  expect(await list({ pageSize: 4 })).toEqual([all.slice(0, 4), all.slice(4)]);
  expect(await list({ pageSize: 3 })).toEqual([all.slice(0, 3), all.slice(3)]);
  expect(await list({ pageSize: 1, labelSelector: picked })).toEqual([
    [all[0]],
    [all[3]],
    [all[5]],
  ]);
  expect(await list({ pageSize: 1, labelSelector: { group: "none" } })).toEqual([[]]);

  await node.destroy(all[1]);
  expect(await list({ pageSize: 1, states: [InstanceState.DESTROYED] })).toEqual([[all[1]]]);
  expect(await list({})).toEqual([all]);
});

test("a change between two pages neither repeats nor hides the rest", async () => {
  const ids = await createAll({}, {}, {}, {});
  const request = { states: [InstanceState.CREATED], pageSize: 2 };
  const first = await instancePage(request);
  for (const id of first.ids) await node.destroy(id);
  expect(await instancePage({ ...request, pageToken: first.nextPageToken })).toEqual({
    ids: ids.slice(2),
    nextPageToken: "",
  });
});

test("snapshots come in pages, oldest first, of one instance or of the node", async () => {
  const [named, other] = [await node.run({}, { name: "listed" }), await node.run()];
  const ids = [];
  for (const id of [named, other]) ids.push((await node.pause(id)).snapshotId);
  for (const id of [named, other, named]) ids.push(await node.snapshot(id));

  expect(await pages(snapshotPage, { pageSize: 3 })).toEqual([ids.slice(0, 3), ids.slice(3)]);
  expect(await pages(snapshotPage, { instanceId: "listed", pageSize: 2 })).toEqual([
    [ids[0], ids[2]],
    [ids[4]],
  ]);
  await expect(snapshotPage({ instanceId: "nobody" })).rejects.toMatchObject({
    code: Code.NotFound,
  });
});

test.each(["listInstances", "listSnapshots"])(
  "%s refuses a token that no node gave out",
  async (method) => {
    const refusal = await node.refusal(method, { pageSize: 1, pageToken: "page-2" });
    expect(refusal).toMatch(/^INVALID_SPEC.*page_token/);
  },
);

test("a damaged manifest hides its own template, and no other", async () => {
  const source = await node.run();
  const { snapshotId } = await node.done("createTemplate", { name: "bad", source });
  await node.done("createTemplate", { name: "good", source });
  node.simulation.db.prepare("UPDATE snapshots SET record = x'ff' WHERE id = ?").run(snapshotId);
  expect((await node.call("listTemplates")).templates).toMatchObject([{ name: "good" }]);
  expect(await node.refusal("listTemplates", { name: "bad" })).toContain("is damaged");
});

test("an instance shows the command that it runs, without variables, and why it FAILED", async () => {
  const instanceId = await node.create({ process: { env: { KEY: "secret" } } });
  await node.whileBroken(/^go /, () => node.attempt("startInstance", { instanceId }));
  const { process, failure } = node.get(instanceId);
  expect([process.startCmd, process.env]).toEqual([["work"], {}]);
  expect(failure.message).toBe("A simulated fault.");
  await node.start(instanceId);
  expect(node.get(instanceId).failure).toBeUndefined();
});
