import { Sandbox, Volume } from "e2b";
import { expect, test } from "vitest";
import { e2bNode, failure, sh } from "./support.js";

const { url } = await e2bNode();

test("a volume is filled from outside, mounted, read again, and destroyed", async () => {
  const volume = await Volume.create("shared");
  expect(await Volume.list()).toEqual([{ volumeId: "shared", name: "shared" }]);
  const written = await volume.writeFile("/dir/a", "given", { force: true, mode: 0o600 });
  expect(written).toMatchObject({ path: "/dir/a", type: "file", size: 5, mode: 0o600 });
  expect(await volume.updateMetadata("/dir/a", { uid: 7, mode: 0o644 })).toMatchObject({
    uid: 7,
    mode: 0o644,
  });

  const sandbox = await Sandbox.create({ volumeMounts: { "/mnt/data": volume } });
  expect((await sandbox.getInfo()).volumeMounts).toEqual([{ name: "shared", path: "/mnt/data" }]);
  await sh(sandbox, "cd /mnt/data; mv dir/a b");
  expect(await failure(Volume.destroy("shared"))).toContain("is mounted by");
  await sandbox.kill();

  expect((await volume.list("/")).map(({ path }) => path)).toEqual(["/b", "/dir"]);
  expect(await (await Volume.connect("shared")).readFile("/b")).toBe("given");
  expect(await volume.exists("/dir/a")).toBe(false);
  expect([await Volume.destroy("shared"), await Volume.destroy("shared")]).toEqual([true, false]);
});

test("a volume's token opens neither another volume, nor a later one of its name, nor the API", async () => {
  const { token } = await Volume.create("first");
  await Volume.create("second");
  const statusOf = async (path: string) =>
    (await fetch(url + path, { headers: { authorization: `Bearer ${token}` } })).status;
  for (const path of ["/volumecontent/second/dir?path=/", "/volumes/second", "/v2/sandboxes"])
    expect(await statusOf(path), path).toBe(401);
  await Volume.destroy("first");
  await Volume.create("first");
  expect(await statusOf("/volumecontent/first/dir?path=/")).toBe(404);
});
