import { randomBytes } from "node:crypto";
import { readFileSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { mkdtemp, open } from "node:fs/promises";
import { join } from "node:path";
import { create } from "@bufbuild/protobuf";
import { afterAll, describe, expect, test } from "vitest";
import { Bucket } from "../../src/bucket/bucket.js";
import { collect } from "../../src/bucket/collect.js";
import { download } from "../../src/bucket/download.js";
import { S3 } from "../../src/bucket/s3.js";
import { StoreKey } from "../../src/bucket/store-key.js";
import { Upload } from "../../src/bucket/upload.js";
import { HeadSchema } from "../../src/gen/barista/journal/v1/bucket_pb.js";
import { remove } from "../../src/host/files.js";
import { S3_SERVERS, startS3 } from "../support/s3.js";
import { seeded } from "../support/workload.js";

const { signal } = new AbortController();
const dir = await mkdtemp("/var/tmp/barista-test-storage-");
afterAll(() => remove(dir));

describe.each(S3_SERVERS)("on %s", async (kind) => {
  const server = await startS3("127.0.0.1", kind);
  afterAll(() => server.close());

  async function newBucket(name: string) {
    const url = `s3://sessions/${name}`;
    const bucket = new Bucket(new S3(url, server.env), new StoreKey("a key"), "node");
    await bucket.addMark("owner", undefined, "node", signal);
    async function send(path: string, earlier?) {
      const upload = new Upload(bucket, await bucket.generation(signal), signal);
      if (earlier) await upload.learn(earlier);
      const file = await upload.send("file", path);
      await upload.finish();
      return file;
    }
    async function fetch(file) {
      const folder = await mkdtemp(join(dir, "back-"));
      await download(bucket, [file], folder, signal);
      return join(folder, "file");
    }
    const totalBytes = async () =>
      [...(await server.sizesIn(url)).values()].reduce((a, b) => a + b, 0);
    return { bucket, send, fetch, totalBytes };
  }
  const fileWith = (bytes: Buffer) => {
    const path = join(dir, randomBytes(8).toString("hex"));
    writeFileSync(path, bytes);
    return path;
  };

  test("files come back whole, with their holes, and the bucket shows nothing of them", async () => {
    const { bucket, send, fetch, totalBytes } = await newBucket("whole");
    const text = Buffer.from(
      Array.from({ length: 200_000 }, (_, n) => `a plain line ${n}\n`).join(""),
    );
    for (const bytes of [Buffer.alloc(0), Buffer.from("small"), Buffer.alloc(10_000), text])
      expect(readFileSync(await fetch(await send(fileWith(bytes)))).equals(bytes)).toBe(true);
    expect(await totalBytes()).toBeLessThan(text.length / 5);
    for (const name of await bucket.names("", signal))
      expect(Buffer.from(await bucket.objects.get(name, signal)).includes("plain line")).toBe(
        false,
      );

    const [sparse, far] = [fileWith(Buffer.from("start")), 2 ** 32 + 4000];
    truncateSync(sparse, far + 5000);
    const handle = await open(sparse, "r+");
    await handle.write("across two pages".repeat(10), far);
    await handle.close();
    const back = await fetch(await send(sparse));
    expect([statSync(back).size, statSync(back).blocks < 100]).toEqual([far + 5000, true]);
    const copy = await open(back);
    expect(String((await copy.read(Buffer.alloc(160), 0, 160, far)).buffer)).toBe(
      "across two pages".repeat(10),
    );
    await copy.close();
  });

  test("a file whose pages have shifted, and changed by 2%, costs under 3%", async () => {
    const { send, fetch, totalBytes } = await newBucket("again");
    const [heap, random] = [randomBytes(12 << 20), seeded()];
    const first = await send(fileWith(heap));
    const before = await totalBytes();
    for (let n = 0; n < 0.02 * (heap.length / 4096); n++)
      heap[Math.floor(random() * heap.length)] ^= 1;
    const shifted = Buffer.concat([randomBytes(4096), heap]);
    expect(readFileSync(await fetch(await send(fileWith(shifted), first))).equals(shifted)).toBe(
      true,
    );
    expect((await totalBytes()) - before).toBeLessThan(0.03 * heap.length);
  });

  test("an object that is changed, swapped or missing is refused, and holds up no later upload", async () => {
    const { bucket, send, fetch } = await newBucket("damaged");
    const file = await send(fileWith(randomBytes(5 << 20)));
    const [one, other] = file.packs;
    const sealed = Buffer.from(await bucket.objects.get(one, signal));
    sealed[1000] ^= 1;
    for (const bytes of [sealed, await bucket.objects.get(other, signal)]) {
      await bucket.objects.put(one, bytes, signal);
      await expect(fetch(file)).rejects.toThrow("is damaged");
    }
    await bucket.objects.delete(one, signal);
    await expect(fetch(file)).rejects.toThrow("lacks the object");

    await bucket.objects.delete(file.segments[0], signal);
    const bytes = randomBytes(9000);
    expect(readFileSync(await fetch(await send(fileWith(bytes), file)))).toEqual(bytes);
  });

  test("a collection keeps what a head names, over several pages of a listing", async () => {
    const { bucket, send, fetch } = await newBucket("collected");
    const [kept, doomed] = [
      await send(fileWith(randomBytes(9000))),
      await send(fileWith(randomBytes(9000))),
    ];
    await bucket.publish(
      "heads/a/1",
      create(HeadSchema, { rest: { parts: [{ files: [kept] }] } }),
      "0",
      signal,
    );
    bucket.objects.pageSize = 2;
    expect(await bucket.names("objects/", signal)).toHaveLength(4);
    await collect(bucket, () => [], Date.now(), signal);
    expect(await bucket.names("objects/", signal)).toEqual(
      [...kept.packs, ...kept.segments].sort(),
    );
    await fetch(kept);
    const late = create(HeadSchema, { rest: { parts: [{ files: [doomed] }] } });
    await expect(bucket.publish("heads/b/1", late, "0", signal)).rejects.toThrow("overtaken");
  });

  test("a bucket that is not there is no empty one", async () => {
    const s3 = new S3(" S3://Missing/a// ", server.env);
    await expect(s3.get("x", signal)).rejects.toThrow(
      "s3://missing/a cannot be used: it answers 404 NoSuchBucket",
    );
  });
});
