import { createCipheriv, createHash } from "node:crypto";
import { mkdtemp, open, readdir, readFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { create } from "@bufbuild/protobuf";
import { onTestFinished } from "vitest";
import { systemClock } from "../../src/core/clock.js";
import { newId } from "../../src/core/ids.js";
import { SnapshotSchema } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { namesIn, remove } from "../../src/host/files.js";
import { openSnapshots } from "../../src/snapshots/index.js";
import { runJob } from "../../src/snapshots/pages/jobs.js";
import { Pack } from "../../src/snapshots/pages/pack.js";
import { isPackName } from "../../src/snapshots/pages/pack-folder.js";

export const PAGE = 4096;
export const NEVER = new AbortController().signal;

/** The same number always gives the same page. 0 is zeros, and an odd one compresses well. */
export function pageOf(n: number) {
  if (n % 2 === 1) return Buffer.alloc(PAGE, `page ${n} `);
  const key = createHash("sha256").update(String(n)).digest();
  const zeros = Buffer.alloc(PAGE);
  return n === 0 ? zeros : createCipheriv("aes-256-ctr", key, key.subarray(16)).update(zeros);
}

export const contentOf = (pages: number[]) => Buffer.concat(pages.map(pageOf));

export const range = (first: number, count: number) =>
  Array.from({ length: count }, (_, n) => first + n);
export const CONTENT = contentOf(range(1, 200));

/** A store for the current test, with one snapshot. */
export async function storeWith(content = CONTENT) {
  const store = await TestStore.make();
  onTestFinished(() => store.close());
  const isWhole = async (id: string, expected = content) =>
    (await store.read(id)).every((found) => found.equals(expected));
  return { store, id: await store.add(content), isWhole };
}

/** Real snapshots and a real page store, whose jobs run on the test's own thread. */
export class TestStore {
  snapshots!: ReturnType<typeof openSnapshots>["snapshots"];
  compactor!: ReturnType<typeof openSnapshots>["compactor"];
  verifier!: ReturnType<typeof openSnapshots>["verifier"];
  /** Called each time that a job calls its throttle, and just before the job. */
  onThrottle = (_job: string) => {};
  beforeJob = async (_job: string) => {};
  /** What has been reported of damage, other than by a scrub. */
  readonly findings: string[] = [];
  readonly pagesDir: string;

  private constructor(readonly dir: string) {
    this.pagesDir = join(dir, "pages");
    this.restart();
  }

  static async make() {
    return new TestStore(await mkdtemp(join(tmpdir(), "barista-pages-")));
  }

  restart() {
    const dir = this.pagesDir;
    const report = (finding: string) => void this.findings.push(finding);
    const run = async (name, args, signal) => {
      await this.beforeJob(name);
      const throttle = () => {
        this.onThrottle(name);
        signal?.throwIfAborted();
      };
      return runJob({ dir, throttle, report }, name, args);
    };
    const pages = { dir, run, report, giveWay() {} };
    Object.assign(this, openSnapshots(join(this.dir, "snapshots"), pages, systemClock));
  }

  /** Makes a snapshot with this content as both its memory and its sparse disk. */
  async add(content: Buffer, hasChecksum = true) {
    const snapshot = create(SnapshotSchema, { snapshotId: newId() });
    for (const part of ["memory", "disk"] as const) {
      const file = await open(
        join(await this.snapshots.begin(snapshot.snapshotId, part), "img"),
        "w",
      );
      await file.truncate(content.length);
      const zeros = pageOf(0);
      const first = Array.from({ length: content.length / PAGE }).findIndex(
        (_, n) => !content.subarray(n * PAGE, (n + 1) * PAGE).equals(zeros),
      );
      const start = Math.max(0, first) * PAGE;
      await file.write(content, start, content.length - start, start);
      await file.close();
      await this.snapshots.seal(snapshot, part);
    }
    if (hasChecksum) await this.snapshots.addChecksums(snapshot.snapshotId);
    else this.snapshots.oweChecksums(snapshot.snapshotId);
    return snapshot.snapshotId;
  }

  compact(id: string) {
    return this.compactor.compact(id, () => true, NEVER);
  }

  collect(extent: "all" | "most" = "all") {
    return this.compactor.collect(extent, NEVER);
  }

  scrub() {
    return this.compactor.scrub(NEVER);
  }

  async copy(id: string) {
    const copy = newId();
    for (const part of ["memory", "disk"] as const)
      await this.snapshots.copy(id, copy, part, NEVER);
    return copy;
  }

  /** The memory and the disk, as a rollback would get them. */
  async read(id: string) {
    const copy = await this.copy(id);
    try {
      await this.snapshots.check(copy, "memory", "quick");
      await this.snapshots.expand(copy, NEVER);
      return [await readFile(this.file(copy, "memory")), await readFile(this.file(copy, "disk"))];
    } finally {
      await this.snapshots.remove(copy);
    }
  }

  file(id: string, part: "memory" | "disk") {
    return join(this.snapshots.folder(id, part), "img");
  }

  names(id: string) {
    return readdir(this.snapshots.folder(id, "memory"));
  }

  async packs() {
    return (await namesIn(this.pagesDir)).filter(isPackName);
  }

  /** How many pages the packs hold. */
  async pageCount() {
    const counts = (await this.packs()).map((name) =>
      Pack.withoutRepair(this.pagesDir, name, (pack) => pack.entries().length),
    );
    return counts.reduce((sum, count) => sum + count, 0);
  }

  close() {
    return remove(this.dir);
  }
}
