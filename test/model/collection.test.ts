// Nodes upload and destroy sessions that share an image, while two others collect the bucket.
import { create, fromBinary } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { Bucket, Overtaken, objectsOf, partsOf, sortable } from "../../src/bucket/bucket.js";
import { collect } from "../../src/bucket/collect.js";
import { BackupPartSchema, HeadSchema } from "../../src/gen/barista/journal/v1/bucket_pb.js";
import { CapsuleObjectType } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { Interleaving } from "./interleaving.js";
import { Random } from "./random.js";

const { signal } = new AbortController();
const FIRST_SEED = Number(process.env.SEED ?? 1);

/** Without compression, whose threads would take the order of events away from the seed. */
class PlainBucket extends Bucket {
  override put = (name, bytes) => this.objects.put(name, bytes, signal);
  override find = (name) => this.objects.get(name, signal);
}

async function runHistory(seed: number, reached: Set<string>): Promise<void> {
  const random = new Random(seed);
  const order = new Interleaving(random);
  const stored = new Map<string, Uint8Array>([["marks/owner/1-fleet", new Uint8Array()]]);
  const change = async (effect: () => unknown) => {
    await order.turn();
    effect();
    const heads = [...stored].filter(([name]) => name.startsWith("heads/"));
    const named = heads
      .flatMap(([, bytes]) => partsOf(fromBinary(HeadSchema, bytes)))
      .flatMap(objectsOf);
    const missing = named.filter((name) => !stored.has(name));
    if (missing.length > 0) expect.fail(`A head lacks ${missing}. Replay it with SEED=${seed}.`);
  };
  const objects = {
    put: (name, bytes) => change(() => stored.set(name, bytes)),
    delete: (name) =>
      change(() => stored.delete(name) && reached.add(`removing ${name.split("/")[0]}`)),
    get: (name) => order.turn().then(() => stored.get(name)),
    /** It sees the bucket anew for each page of three. */
    async *list(prefix) {
      for (let after = ""; ; ) {
        await order.turn();
        const page = [...stored.keys()]
          .filter((it) => it.startsWith(prefix) && it > after)
          .sort()
          .slice(0, prefix === "marks/" ? 1000 : 3);
        yield* page;
        if (page.length < 3 || prefix === "marks/") return;
        after = page[2];
      }
    },
  };
  const bucket = new PlainBucket(objects, { nameOf: String }, "fleet");

  async function upload(subject: string, count: number, base) {
    const generation = await bucket.generation(signal);
    async function send(content: string, identity = "") {
      const name = `objects/${generation}/${content}`;
      await bucket.put(name, new Uint8Array());
      return create(BackupPartSchema, {
        type: CapsuleObjectType.IMAGE,
        identity,
        files: [{ packs: [name] }],
      });
    }
    let image = base?.[0] ?? (await bucket.findHint(generation, "image", signal));
    if (!base && image && !objectsOf(image)[0].includes(`/${generation}/`))
      reached.add("an old image is found");
    if (!image) {
      image = await send("image", "image");
      await bucket.putHint(generation, image, signal);
    }
    const parts = [image, base?.at(-1) ?? [], await send(`${subject}-${count}`)].flat();
    const name = `heads/${subject}/${sortable(count)}`;
    await bucket.publish(name, create(HeadSchema, { rest: { parts } }), generation, signal);
    await bucket.removeHeads(subject, name, signal);
    return parts;
  }

  async function work(subject: string) {
    let base: unknown;
    for (let count = 0; count < 8; count++) {
      if (random.chance(0.4)) base = await bucket.removeHeads(subject, undefined, signal);
      base = await upload(subject, count, base).catch((error) => {
        if (!(error instanceof Overtaken)) throw error;
        reached.add("an upload is overtaken");
        return base;
      });
    }
  }
  async function collectOften() {
    for (let round = 0; round < 3; round++) {
      for (let turns = random.below(25); turns > 0; turns--) await order.turn();
      await collect(bucket, () => [], Date.now(), signal);
    }
  }
  await order.run([work("a"), work("b"), collectOften(), collectOften()]);
}

test("no head ever lacks an object", async () => {
  const reached = new Set<string>();
  for (let seed = FIRST_SEED; seed < FIRST_SEED + 400; seed++) await runHistory(seed, reached);
  expect([...reached]).toEqual(
    expect.arrayContaining(["removing objects", "an upload is overtaken", "an old image is found"]),
  );
});
