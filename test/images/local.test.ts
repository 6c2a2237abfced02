import { writeFileSync } from "node:fs";
import { mkdir, readdir, readFile, stat, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { expect, test } from "vitest";
import { ErrorReason } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { ARCH } from "../../src/host/machine.js";
import { run } from "../../src/host/programs.js";
import { ImageStore } from "../../src/images/image-store.js";
import { busyboxImage, nodeImage } from "../support/images.js";
import { foreignImage, markedImage, markOf, newStore, scratchDir } from "./fixtures.js";

const notFound = { reason: ErrorReason.TEMPLATE_NOT_FOUND };

test("an image keeps its files and configuration, under its manifest's digest", async () => {
  const config = {
    entrypoint: ["/bin/env", "--"],
    cmd: ["sh", "-c", "echo 'a, b'"],
    env: { OPTIONS: "a=b c", EMPTY: "" },
    workdir: "/srv",
    user: "app:staff",
  };
  const { source, layout, mark } = await markedImage(config);
  const { dir, pull } = newStore();
  const image = await pull(source);

  const index = JSON.parse(await readFile(join(layout, "index.json"), "utf8"));
  expect(image).toMatchObject({ digest: index.manifests[0].digest, config });
  expect(image.sizeBytes).toBeGreaterThan(0);
  expect(await markOf(image)).toBe(mark);
  expect(await new ImageStore(dir).list()).toEqual([image]);
  expect((await stat(dirname(image.rootfs))).mode & 0o077).toBe(0);
});

test.each([
  ["oci-archive", []],
  ["docker-archive", []],
  ["oci", ["--dest-compress-format=zstd"]],
])("%s %j is pulled", async (transport, flags) => {
  const { source, mark } = await markedImage();
  const copy = `${transport}:${scratchDir()}/copy`;
  await run("skopeo", ["--insecure-policy", "copy", ...flags, source, copy]);
  expect(await markOf(await newStore().pull(copy))).toBe(mark);
});

test("content that does not have the digest asked for is refused", async () => {
  const { dir, pull } = newStore();
  const digest = `sha256:${"0".repeat(64)}`;
  const { source } = await markedImage();
  await expect(pull(source, { digest })).rejects.toMatchObject(notFound);
  await expect(pull(source, { digest: "../x" })).rejects.toThrow("is not a digest");
  expect(await readdir(dir)).toEqual([]);
});

test("an image that is rebuilt during its pull is not stored under the old digest", async () => {
  const { dir, pull } = newStore();
  const first = await markedImage();
  const index = join(first.layout, "index.json");
  const before = await readFile(index);
  await markedImage({}, first.layout);
  const after = await readFile(index);
  await writeFile(index, before);

  const onProgress = (text: string) => text.startsWith("Fetching") && writeFileSync(index, after);
  await expect(pull(first.source, { onProgress })).rejects.toThrow("has the digest");
  expect(await readdir(dir)).toEqual([]);
});

test("a missing folder, archive or tag is not found", async () => {
  const { layout } = await markedImage();
  const { pull } = newStore();
  for (const source of [
    `oci:${layout}:v2`,
    `oci:${layout}/none:v1`,
    `oci-archive:${layout}/none.tar`,
    `docker-archive:${layout}/none.tar`,
  ]) {
    await expect(pull(source)).rejects.toMatchObject(notFound);
  }
});

test("an image for another architecture is refused, naming both", async () => {
  const { source } = await foreignImage();
  await expect(newStore().pull(source)).rejects.toThrow(new RegExp(`s390x.*${ARCH}`));
});

test("removing an image and clearing what a crash left keep the other images", async () => {
  const { dir, store, pull } = newStore();
  const kept = await pull((await markedImage()).source);
  const { digest } = await pull((await markedImage()).source);
  await mkdir(join(dir, "unfinished-crashed/image/rootfs"), { recursive: true });

  const removing = store.remove(digest);
  expect(await store.get(digest)).toBeUndefined();
  await Promise.all([removing, store.remove(digest)]);
  await store.clearUnfinished();
  expect(await store.list()).toEqual([kept]);
  expect(await readdir(dir)).toHaveLength(1);
});

test("an image stored in a later format is refused, not misread", async () => {
  const { store, pull } = newStore();
  const { digest, rootfs } = await pull((await markedImage()).source);
  await writeFile(join(dirname(rootfs), "image.json"), '{"formatVersion":2}');
  await expect(store.get(digest)).rejects.toThrow("Upgrade Barista");
  expect(await store.list()).toEqual([{ digest, sizeBytes: 0 }]);
});

test("the programs in the test images run for a plain user, with nothing of the host", async () => {
  const { pull } = newStore();
  const inside = async (source: string, ...command: string[]) =>
    run("chroot", ["--userspec=1000:1000", (await pull(source)).rootfs, ...command]);
  expect(await inside(await busyboxImage(), "/bin/whoami")).toBe("app\n");
  const script = "new Response(process.version).text().then(console.log)";
  expect(await inside(await nodeImage(), "/usr/bin/node", "-e", script)).toBe(
    `${process.version}\n`,
  );
});
