// An instance's disk at rest, as the runtimes use it.
import {
  mkdirSync,
  mkdtempSync,
  readdirSync,
  renameSync,
  rmSync,
  truncateSync,
  writeFileSync,
} from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import {
  CHAIN_FILE,
  layersOf,
  PLAIN_FILE,
  readWholeChain,
  UNSYNCED_MARK,
} from "../../src/disks/chain.js";
import { LayeredDisk } from "../../src/disks/layered-disk.js";
import { SHORT_CHAIN } from "../../src/disks/merge-plan.js";
import type { Tidying } from "../../src/disks/tidy.js";
import { ErrorReason } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { run } from "../../src/host/programs.js";
import { sizeOf } from "../../src/host/space.js";
import { Disk } from "../../src/runtimes/local/disk.js";
import { RunDir } from "../../src/runtimes/local/run-dir.js";
import type { Sandbox } from "../../src/runtimes/runtime.js";

const MIB = 1 << 20;
const NEVER = new AbortController().signal;
const TIDYING: Tidying = {
  extent: "most",
  room: { claim: (_, __, work) => work() },
  signal: NEVER,
};
const BOOTED = { bundleRef: "any" } as Sandbox;

function diskOf(sizeBytes: number) {
  const dir = mkdtempSync(join(tmpdir(), "barista-layers-"));
  onTestFinished(() => rmSync(dir, { recursive: true }));
  const [folder, runDir] = [join(dir, "instance"), join(dir, "run")];
  mkdirSync(folder);
  writeFileSync(join(folder, PLAIN_FILE), "");
  truncateSync(join(folder, PLAIN_FILE), sizeBytes);
  const disk = new Disk(folder, new RunDir(runDir));
  function asGuest<T>(work: (served: LayeredDisk) => T): T {
    const served = new LayeredDisk(folder);
    const result = work(served);
    served.sync();
    served.close();
    return result;
  }
  return {
    dir,
    folder,
    runDir,
    disk,
    asGuest,
    write: (data: Buffer | string, offset: number) =>
      asGuest((it) => it.write(Buffer.from(data), offset)),
    read(offset: number, bytes: number) {
      const found = Buffer.alloc(bytes);
      asGuest((it) => it.read(found, offset));
      return found;
    },
    async snapshot() {
      const to = mkdtempSync(join(dir, "snapshot-"));
      await disk.copyTo(to, NEVER);
      return to;
    },
    takenMib: async () => Number((await sizeOf(dir)).allocatedBytes) / MIB,
  };
}

test("the snapshots of a disk of 500 GiB take what changed, and an unchanged one adds no layer", async () => {
  const { folder, disk, write, read, snapshot, takenMib } = diskOf(500 * 2 ** 30);
  const far = 499 * 2 ** 30;
  write(Buffer.alloc(8 * MIB, "a"), far);
  await snapshot();
  write("changed", far + 1);
  for (let n = 0; n < 3; n++) await snapshot();
  expect(readWholeChain(folder).sealed).toHaveLength(2);
  expect(String(read(far, 9))).toBe("achangeda");
  expect(await takenMib()).toBeLessThan(8.4);
  expect((await disk.size()).apparentBytes).toBe(500n << 30n);
});

test("a snapshot that adds no layer still finishes a seal that was cut short", async () => {
  const { folder, snapshot } = diskOf(MIB);
  await snapshot();
  writeFileSync(join(folder, UNSYNCED_MARK), "");
  await snapshot();
  expect(readdirSync(folder)).not.toContain(UNSYNCED_MARK);
});

test("the host gets back what the guest has deleted, once no snapshot has it", async () => {
  const { disk, asGuest, write, read, snapshot, takenMib } = diskOf(64 * MIB);
  write(Buffer.alloc(16 * MIB, "a"), 0);
  const kept = await snapshot();
  asGuest((it) => it.zero(0, 6 * MIB));
  await disk.tidy(TIDYING);
  expect(await takenMib()).toBeCloseTo(16, 0);

  rmSync(kept, { recursive: true });
  await disk.tidy(TIDYING);
  expect(await takenMib()).toBeCloseTo(10, 0);
  expect(String(read(6 * MIB - 1, 2))).toBe("\0a");
});

test("a long chain is merged, also after a copy that has filled its holes", async () => {
  const { dir, folder, disk, asGuest, write, read, snapshot } = diskOf(MIB);
  const expected = Buffer.alloc(MIB, "-");
  write(expected, 0);
  for (let n = 0; n <= SHORT_CHAIN; n++) {
    write(String(n), n * 10_000);
    expected.write(String(n), n * 10_000);
    asGuest((it) => it.zero(MIB - (n + 1) * 8192, 4096));
    expected.fill(0, MIB - (n + 1) * 8192, MIB - (n + 1) * 8192 + 4096);
    await snapshot();
  }
  renameSync(folder, join(dir, "original"));
  await run("cp", ["-r", "--sparse=never", "--reflink=never", join(dir, "original"), folder]);
  await disk.tidy(TIDYING);
  const chain = readWholeChain(folder);
  expect(chain.sealed.length).toBeLessThan(4);
  expect(readdirSync(folder).sort()).toEqual([...layersOf(chain), CHAIN_FILE].sort());
  expect(read(0, MIB).equals(expected)).toBe(true);
});

test("a sandbox without a server gets a full copy, which a rollback does not write to", async () => {
  const { folder, runDir, disk, write, read, snapshot } = diskOf(MIB);
  write("first", 0);
  mkdirSync(runDir);
  const copy = await snapshot();
  expect([readdirSync(folder), readdirSync(copy)]).toEqual([[PLAIN_FILE], [PLAIN_FILE]]);
  write("later", 0);

  rmSync(runDir, { recursive: true });
  await run("cp", ["-rl", copy, `${copy}-working`]);
  await disk.takeFrom(`${copy}-working`);
  expect(String(read(0, 5))).toBe("first");
  write("again", 0);
  await disk.takeFrom(`${copy}-working`);
  expect(String(read(0, 5))).toBe("again");
  expect(await run("head", ["-c5", join(copy, PLAIN_FILE)])).toBe("first");
});

test.each<[string, (list: string, layer: string) => void, RegExp]>([
  ["a missing layer", (_, layer) => rmSync(layer), /\.img, is missing/],
  ["a short layer", (_, layer) => truncateSync(layer, 10), /has 10 of 1048576 bytes/],
  ["a missing chain", (list) => rmSync(list), /is missing, as is disk.json/],
  ["a torn chain", (list) => truncateSync(list, 20), /disk.json, cannot be read/],
  ["a later format", (list) => writeFileSync(list, '{"format":2}'), /unknown format 2/],
])("a disk with %s is refused by name, and loses no other file", async (_, harm, message) => {
  const { folder, disk, snapshot } = diskOf(MIB);
  await snapshot();
  harm(join(folder, CHAIN_FILE), join(folder, readWholeChain(folder).sealed[0]));
  const names = readdirSync(folder);
  await expect(disk.ensure(BOOTED, NEVER)).rejects.toMatchObject({
    reason: ErrorReason.SNAPSHOT_INVALIDATED,
    message: expect.stringMatching(message),
  });
  await disk.tidy(TIDYING).catch(() => {});
  expect(readdirSync(folder)).toEqual(names);
});

test("a removal ends a merge that is under way", async () => {
  const { dir, disk, asGuest, write, snapshot } = diskOf(64 * MIB);
  write(Buffer.alloc(8 * MIB, "a"), 0);
  rmSync(await snapshot(), { recursive: true });
  asGuest((it) => it.zero(0, 5 * MIB));
  let removing: Promise<void> | undefined;
  const claim: Tidying["room"]["claim"] = (_, __, work) => {
    removing = disk.remove();
    return work();
  };
  await disk.tidy({ ...TIDYING, room: { claim } });
  await removing;
  expect(readdirSync(dir)).toEqual([]);
});
