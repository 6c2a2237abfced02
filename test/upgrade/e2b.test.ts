import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Sandbox } from "e2b";
import { expect, onTestFinished, test } from "vitest";
import { key } from "../support/driver.js";
import { busyboxImage } from "../support/images.js";
import { makeNodeDir, TestNode } from "../support/node.js";
import { releases } from "./releases.js";

test.for(releases())("E2B's sandboxes and snapshots from $version go on", async ({ dir }) => {
  const node = new TestNode(await makeNodeDir(false), { gateway: true });
  await node.launch({ gateway: true, cli: join(dir, "dist/cli/main.js") });
  onTestFinished(() => node.close());
  await node.done(node.api.pullImage({ image: await busyboxImage(), name: "base", ...key() }));
  const url = `http://${node.gateway}`;
  const apiKey = readFileSync(join(node.dataDir, "e2b-key"), "utf8").trim();
  const options = { apiUrl: url, sandboxUrl: url, apiKey };

  const source = await Sandbox.create(options);
  const { pid } = await source.commands.run("sleep 1000", { background: true, timeoutMs: 0 });
  await source.files.write("/note", "from the release");
  await source.createSnapshot({ name: "saved" });
  await source.pause();
  await node.restart();

  const listed = await Sandbox.listSnapshots({
    ...options,
    sandboxId: source.sandboxId,
  }).nextItems();
  expect(listed).toMatchObject([{ snapshotId: "saved" }]);
  await source.connect();
  expect(await source.commands.list()).toMatchObject([{ pid }]);
  await source.pause();
  await source.kill();
  expect(await node.snapshots("")).toEqual([]);

  const copy = await Sandbox.create("saved", options);
  expect(await copy.files.read("/note")).toBe("from the release");
  expect(await copy.commands.list()).toMatchObject([{ pid }]);
  expect(await Sandbox.deleteSnapshot("saved", options)).toBe(true);
});
