import { Code } from "@connectrpc/connect";
import { expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { refusal } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { runSession, SESSION } from "../support/session.js";

const node = await nodeForFile();
const image = await busyboxImage();

/** Creates an instance for each of the further labels, and returns their ids in order. */
async function createGroup(group: string, ...labelSets: object[]) {
  const { resources } = SESSION;
  const creating = labelSets.map((it) =>
    node.create(image, { resources, labels: { group, ...it } }),
  );
  const ids = [];
  for (const id of creating) ids.push(await id);
  return ids;
}

async function instancePage(request: object) {
  const { instances, nextPageToken } = await node.api.listInstances(request);
  return { ids: instances.map(({ spec }) => spec.instanceId), nextPageToken };
}

async function snapshotPage(request: object) {
  const { snapshots, nextPageToken } = await node.api.listSnapshots(request);
  return { ids: snapshots.map(({ snapshotId }) => snapshotId), nextPageToken };
}

async function pages(read: typeof instancePage, request: object) {
  const { ids, nextPageToken: pageToken } = await read(request);
  return [ids, ...(pageToken ? await pages(read, { ...request, pageToken }) : [])];
}

test("instances come in full pages, in the order of their ids, whatever a filter leaves out", async () => {
  const made = await createGroup("a", { pick: "y" }, {}, {}, { pick: "y" }, {}, { pick: "y" });
  const [all, picked] = [made.toSorted(), [made[0], made[3], made[5]].sort()];
  const list = (request: object) =>
    pages(instancePage, { labelSelector: { group: "a" }, ...request });

  expect(await list({})).toEqual([all]);
  expect(await list({ pageSize: 2 ** 32 - 1 })).toEqual([all]);
  expect(await list({ pageSize: 4 })).toEqual([all.slice(0, 4), all.slice(4)]);
  expect(await list({ pageSize: 3 })).toEqual([all.slice(0, 3), all.slice(3)]);
  const labelSelector = { group: "a", pick: "y" };
  expect(await list({ pageSize: 1, labelSelector })).toEqual(picked.map((id) => [id]));
  expect(await list({ pageSize: 1, labelSelector: { group: "none" } })).toEqual([[]]);

  await node.destroy(all[1]);
  expect(await list({ pageSize: 1, states: [InstanceState.DESTROYED] })).toEqual([[all[1]]]);
  expect(await list({})).toEqual([all]);
});

test("a change between two pages neither repeats nor hides the rest", async () => {
  const ids = (await createGroup("b", {}, {}, {}, {})).sort();
  const request = { labelSelector: { group: "b" }, states: [InstanceState.CREATED], pageSize: 2 };
  const first = await instancePage(request);
  for (const id of first.ids) await node.destroy(id);
  expect(await instancePage({ ...request, pageToken: first.nextPageToken })).toEqual({
    ids: ids.slice(2),
    nextPageToken: "",
  });
});

test("snapshots come in pages, oldest first, of one instance or of the node", async () => {
  const named = await runSession(node, {}, { policy: { name: "listed" } });
  const other = await runSession(node);
  const ids = [];
  for (const id of [named, other]) ids.push((await node.pause(id)).snapshotId);
  for (const id of [named, other, named]) ids.push(await node.snapshot(id));

  expect(await pages(snapshotPage, { pageSize: 3 })).toEqual([ids.slice(0, 3), ids.slice(3)]);
  expect(await pages(snapshotPage, { instanceId: "listed", pageSize: 2 })).toEqual([
    [ids[0], ids[2]],
    [ids[4]],
  ]);
  expect((await refusal(node.snapshots("nobody"))).code).toBe(Code.NotFound);
});

test("a page token that no node gave out is refused", async () => {
  for (const read of [instancePage, snapshotPage]) {
    expect(await refusal(read({ pageSize: 1, pageToken: "page-2" }))).toMatchObject({
      reason: "INVALID_SPEC",
      message: expect.stringContaining("page_token"),
    });
  }
});
