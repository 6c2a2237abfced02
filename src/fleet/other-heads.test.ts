import { expect, test } from "vitest";
import { headsElsewhere } from "./other-heads.js";

/** What a collection is given when etcd names head 2 of another node's instance, and it has not found that. */
async function given(last: string | undefined, namedNow = "heads/a/2") {
  const instance = { spec: { instanceId: "a" }, nodeId: "theirs" };
  const registry = {
    all: () => [{ instance, head: "heads/a/2" }],
    read: async () => ({ entry: { head: namedNow } }),
  };
  const bucket = { lastHead: async () => last && { name: last, head: last } };
  const heads = [];
  for await (const it of headsElsewhere({ nodeId: "ours", registry, bucket }, new Set()))
    heads.push(it);
  return heads;
}

test("a head that was written during the collection is kept", async () => {
  expect([await given("heads/a/2"), await given("heads/a/3")]).toEqual([
    ["heads/a/2"],
    ["heads/a/3"],
  ]);
});

test("a lost head stops the collection, even if an earlier one is left", async () => {
  for (const last of [undefined, "heads/a/1"])
    await expect(given(last)).rejects.toThrow("has lost the backup of a");
});

test("a head that its owner has removed meanwhile is not lost", async () => {
  expect(await given(undefined, "")).toEqual([]);
});
