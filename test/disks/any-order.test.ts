// A disk is changed, sealed, merged and rolled back at random, beside a flat copy in memory. Before
// every sync, the power is cut in a copy of its folder. SEED=N runs one seed.
import {
  closeSync,
  mkdirSync,
  mkdtempSync,
  openSync,
  rmSync,
  truncateSync,
  writeFileSync,
} from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { BLOCK_BYTES } from "../../src/disks/block-map.js";
import { type Chain, PLAIN_FILE, readWholeChain } from "../../src/disks/chain.js";
import { adopt, replaceLayers, sealInto } from "../../src/disks/chain-changes.js";
import { LayeredDisk } from "../../src/disks/layered-disk.js";
import { OpenChain } from "../../src/disks/merge.js";
import { syncPath } from "../../src/host/files.js";
import { Random } from "../model/random.js";
import { BLOCKS, contentOf, Power, SIZE_BYTES, START } from "./power.js";

const hooks = vi.hoisted(() => ({ sync(_fd: number) {} }));
vi.mock("node:fs", async (original) => {
  const sync = (fd: number) => hooks.sync(fd);
  return { ...(await original<object>()), fsyncSync: sync, fdatasyncSync: sync };
});
vi.mock("node:fs/promises", async (original) => {
  const real = await original<typeof import("node:fs/promises")>();
  async function open(...args: Parameters<typeof real.open>) {
    const file = await real.open(...args);
    const sync = async () => hooks.sync(file.fd);
    return Object.assign(file, { sync, datasync: sync });
  }
  return { ...real, open };
});

const SEEDS = process.env.SEED ? [Number(process.env.SEED)] : [1, 2, 3, 4];
const STEPS = 160;
const BYTES = BLOCKS * BLOCK_BYTES;
const NEVER = new AbortController().signal;

class Killed extends Error {}

function readAll(disk: LayeredDisk): Buffer {
  const found = Buffer.alloc(BYTES + 100, 0xee);
  return found.subarray(0, disk.read(found, START));
}

function readFolder(folder: string): Buffer {
  const disk = new LayeredDisk(folder);
  try {
    return readAll(disk);
  } finally {
    disk.close();
  }
}

class World {
  readonly dir = mkdtempSync(join(tmpdir(), "barista-layers-"));
  readonly folder = join(this.dir, "instance");
  readonly power: Power;
  disk!: LayeredDisk;
  flat = Buffer.alloc(BYTES);
  /** What the disk held at its last sync, and after each change since. */
  versions = [Buffer.from(this.flat)];
  /** What a rollback that is under way may leave instead, and then as a whole. */
  target?: Buffer;
  readonly snapshots: { folder: string; flat: Buffer; files: Map<string, Buffer> }[] = [];
  merge?: { planned: Chain; range: [number, number] };
  #folders = 0;

  constructor(readonly random: Random) {
    mkdirSync(this.folder);
    // Syncs that run side by side end in any order, which must not change the steps of a seed.
    this.power = new Power(this.folder, new Random(random.below(1e9)));
    hooks.sync = (fd) => this.power.sync(fd);
  }

  async start() {
    const plain = join(this.folder, PLAIN_FILE);
    writeFileSync(plain, "");
    truncateSync(plain, SIZE_BYTES);
    for (const path of [plain, this.folder]) await syncPath(path);
    this.disk = new LayeredDisk(this.folder);
    this.power.onSync = () => this.cutPower();
  }

  newFolder = () => join(this.dir, String(this.#folders++));

  expectAllowed(found: Buffer) {
    if (this.target?.equals(found)) return;
    for (let at = 0; at < BYTES; at += BLOCK_BYTES) {
      const isAt = (it: Buffer) =>
        it.compare(found, at, at + BLOCK_BYTES, at, at + BLOCK_BYTES) === 0;
      if (!this.versions.some(isAt)) throw new Error(`Block ${at / BLOCK_BYTES} is wrong.`);
    }
  }

  cutPower() {
    const { onSync } = this.power;
    const copy = this.newFolder();
    this.power.cut(copy);
    this.power.onSync = () => {};
    this.expectAllowed(readFolder(copy));
    this.power.onSync = onSync;
    rmSync(copy, { recursive: true });
  }

  range(): [number, number] {
    const unit = this.random.pick([1, 512, BLOCK_BYTES, BLOCK_BYTES]);
    const start = this.random.below(BYTES / unit) * unit;
    const bytes = (1 + this.random.below((6 * BLOCK_BYTES) / unit)) * unit;
    return [start, Math.min(BYTES, start + bytes)];
  }

  change(isZeroing: boolean) {
    const [start, end] = this.range();
    const pattern = this.random.chance(0.1) || isZeroing ? 0 : `${this.random.below(1e9)} `;
    this.flat.fill(pattern, start, end);
    this.versions.push(Buffer.from(this.flat));
    if (isZeroing) this.disk.zero(START + start, end - start);
    else this.disk.write(this.flat.subarray(start, end), START + start);
  }

  read() {
    const [start, end] = this.range();
    const found = Buffer.alloc(end - start, 0xee);
    this.disk.read(found, START + start);
    expect(found.equals(this.flat.subarray(start, end))).toBe(true);
  }

  sync() {
    this.disk.sync();
    this.versions = [Buffer.from(this.flat)];
    this.cutPower();
  }

  /** The host's cache keeps what the server had written, and its maps are lost. */
  async killServer() {
    this.disk.close();
    this.disk = new LayeredDisk(this.folder);
    this.flat = readAll(this.disk);
    this.expectAllowed(this.flat);
    await syncPath(join(this.folder, readWholeChain(this.folder).top ?? ""));
  }

  /** The node changes the chain, and may be killed at any of its syncs. It says whether it lived. */
  async borrow(work: () => Promise<void>): Promise<boolean> {
    this.sync();
    this.disk.close();
    let syncsLeft = this.random.chance(0.5)
      ? this.random.pick([0, 1, 2, 3, 3, 4, 4, 4])
      : Number.POSITIVE_INFINITY;
    this.power.onSync = () => {
      this.cutPower();
      if (syncsLeft-- <= 0) throw new Killed();
    };
    const hasLived = await work().then(
      () => true,
      (error) => (error instanceof Killed ? false : Promise.reject(error)),
    );
    this.power.onSync = () => this.cutPower();
    this.disk = new LayeredDisk(this.folder);
    return hasLived;
  }

  async seal() {
    const folder = this.newFolder();
    mkdirSync(folder);
    if (!(await this.borrow(() => sealInto(this.folder, folder)))) return;
    this.snapshots.push({ folder, flat: Buffer.from(this.flat), files: filesOf(folder) });
  }

  async rollBack(snapshot = this.random.pick(this.snapshots)) {
    if (!snapshot) return;
    this.target = snapshot.flat;
    const hasLived = await this.borrow(() => adopt(this.folder, snapshot.folder));
    if (hasLived || readAll(this.disk).equals(snapshot.flat))
      this.flat = Buffer.from(snapshot.flat);
    this.target = undefined;
    this.versions = [Buffer.from(this.flat)];
    this.cutPower();
  }

  /** Anything can happen between the writing of a merged layer and its use. */
  async mergeFurther() {
    const draft = join(this.folder, "merging");
    if (this.merge) {
      const { planned, range } = this.merge;
      this.merge = undefined;
      await this.borrow(() => replaceLayers(this.folder, planned, range, draft));
      return rmSync(draft, { force: true });
    }
    const planned = readWholeChain(this.folder);
    const count = planned.sealed.length;
    if (count === 0) return;
    const first = this.random.below(count);
    const range: [number, number] = [first, first + 1 + this.random.below(count - first)];
    await OpenChain.with(this.folder, planned, NEVER, (it) => it.merge(range, draft));
    this.merge = { planned, range };
  }

  close() {
    this.disk.close();
    this.power.close();
    rmSync(this.dir, { recursive: true });
  }
}

function filesOf(folder: string) {
  const read = (name: string) => {
    const fd = openSync(join(folder, name), "r");
    const { bytes } = contentOf(fd);
    closeSync(fd);
    return bytes;
  };
  return new Map(readWholeChain(folder).sealed.map((name) => [name, read(name)]));
}

test.each(SEEDS)(
  "a layered disk is the same as a flat one, through any crash (seed %i)",
  async (seed) => {
    const world = new World(new Random(seed));
    onTestFinished(() => world.close());
    await world.start();
    for (let step = 0; step < STEPS; step++) {
      await world.random.weighted<() => unknown>([
        [8, () => world.change(false)],
        [3, () => world.change(true)],
        [2, () => world.read()],
        [2, () => world.sync()],
        [1, () => world.cutPower()],
        [1, () => world.killServer()],
        [3, () => world.seal()],
        [3, () => world.mergeFurther()],
        [1, () => world.rollBack()],
      ])();
      expect(readAll(world.disk).equals(world.flat), `after step ${step}`).toBe(true);
    }

    world.power.onSync = () => {};
    expect(world.snapshots.length).toBeGreaterThan(3);
    for (const { folder, flat, files } of world.snapshots) {
      for (const [name, bytes] of filesOf(folder))
        expect(files.get(name)?.equals(bytes), name).toBe(true);
      const fork = world.newFolder();
      mkdirSync(fork);
      await adopt(fork, folder);
      expect(readFolder(fork).equals(flat)).toBe(true);
    }
  },
);
