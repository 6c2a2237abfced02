import { stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { allEnded } from "../../core/all-ended.js";
import { required } from "../../core/required.js";
import { unlessMissing } from "../../host/files.js";
import type { DiskFiles } from "../../images/apply-changes.js";
import { bytesToWriteOut } from "../limits.js";
import { type LocalBootInputs, LocalSnapshots } from "../local/local-runtime.js";
import type { Paths } from "../local/paths.js";
import type { RunDir } from "../local/run-dir.js";
import { isInStandby } from "../local/standby.js";
import type { RuntimeSnapshots, Sandbox, SavePurpose, Thawed } from "../runtime.js";
import { traitsOf } from "./bundle.js";
import { PAGES_FILE, untilLoaded } from "./checkpoint.js";
import { unpin } from "./cpus.js";
import { bytesToLoad, bytesToSave, explainDeletedFile, tmpfsBytes } from "./deleted-files.js";
import { readDisk, syncDisk, unwrittenBytes } from "./disk.js";
import { thaw } from "./freezer.js";
import type { Image } from "./launcher.js";
import { type Guards, needsGuards } from "./legacy/guards.js";
import { hostLimits } from "./limits.js";
import { grant, grantedBytes, lendDuring, loanToLoad, SPARE_BYTES } from "./memory-loan.js";
import { HELD_FILES } from "./mounts/held-files.js";
import type { RunscSandboxes } from "./sandboxes.js";
import { Saver } from "./saver.js";
import { readState } from "./state-reader.js";
import { writeDespiteTimers } from "./timer-race.js";

/** Saves the memory of gVisor sandboxes. */
export class RunscSnapshots extends LocalSnapshots implements RuntimeSnapshots {
  readonly bytesToPause = bytesToWriteOut;

  constructor(
    private readonly sandboxes: RunscSandboxes,
    private readonly inputs: Pick<LocalBootInputs, "bundles" | "room">,
    private readonly guards: Guards,
  ) {
    super(sandboxes.paths, inputs.bundles);
  }

  bytesFreedByRestore(savedBytes: number): number {
    return savedBytes;
  }

  async bytesToCopy({ instanceId }: Sandbox): Promise<number> {
    const { paths } = this;
    const dir = paths.runDir(instanceId);
    const { memoryBytes, disk } = await paths.usage(instanceId);
    const unwritten = await unwrittenBytes(dir, Number(disk?.allocatedBytes ?? 0n));
    const inTmpfs = await tmpfsBytes(dir);
    return Number(memoryBytes) + (await paths.disk(instanceId).bytesToCopy(unwritten)) + inTmpfs;
  }

  async save(
    sandbox: Sandbox,
    folder: string,
    purpose: SavePurpose,
    signal: AbortSignal,
  ): Promise<void> {
    const isPause = purpose === "pause";
    const { paths, connections } = this.sandboxes;
    const dir = paths.runDir(sandbox.instanceId);
    const disk = paths.servedDisk(sandbox.instanceId);
    // A guest cannot be frozen in the middle of a write that waits.
    await disk.onShortage("take");
    await disk.untilNoneWaits();
    // The image counts against the sandbox's limit until it is on disk.
    const imageBytes = Number(hostLimits(sandbox).memoryBytes);
    let owedBytes = 0;
    const lend = (bytes: number) =>
      paths.cgroup(sandbox.instanceId).limitMemory(hostLimits(sandbox, owedBytes + bytes));
    const saver = new Saver(dir, sandbox.bundleRef, folder, signal, async (freezing) => {
      // The freeze waits for every system call, and one of those may yet run out of memory.
      owedBytes = await lendDuring(freezing, sandbox, paths);
      // A guest that still ran would fill this loan with cached writes, which the reserve has no room for.
      await lend(imageBytes);
    });
    const traits = await traitsOf(this.bundles, sandbox.bundleRef);
    const { release, keepsConnections } = traits;
    const isOld = needsGuards(release);
    if (isOld) {
      await this.guards.save(saver, sandbox.address, signal);
    } else {
      await saver.freeze(untilLoaded(dir, signal));
      const forDeletedFiles = await bytesToSave(dir);
      if (forDeletedFiles > 0)
        await allEnded([lend(imageBytes + forDeletedFiles), grant(dir, forDeletedFiles)]);
      if (isPause && !keepsConnections) await connections.resetNow(sandbox, signal);
      const writing = writeDespiteTimers(dir, saver, signal);
      await connections.noteDuring(sandbox, writing.catch(explainDeletedFile));
    }
    if (sandbox.mounts.length > 0) {
      const held = await readState(isOld ? "heldFilesOfOld" : "heldFiles", folder);
      await writeFile(join(folder, HELD_FILES), JSON.stringify(held));
    }
    if (!isPause) await grantForState(dir, folder);
    const holder = required(await dir.pid("holder"), "the sandbox's holder");
    await allEnded([
      disk.unlessStuck(syncDisk(dir, holder)),
      ...(isOld ? [] : [connections.save(sandbox, folder)]),
      // A checkpoint's copy is synced once the workload runs again.
      ...(isPause ? [saver.syncPages()] : []),
    ]);
    await disk.checkNotLost();
    this.sandboxes.expectRestore(sandbox, traits);
  }

  async keepsConnections({ bundleRef }: Sandbox): Promise<boolean> {
    return !needsGuards((await traitsOf(this.bundles, bundleRef)).release);
  }

  async thaw(sandbox: Sandbox): Promise<Thawed> {
    const { paths } = this;
    try {
      await endSave(sandbox, paths);
    } finally {
      await thaw(paths.runDir(sandbox.instanceId));
    }
    // A node may have died while the save had the sandbox on one CPU.
    await unpin(paths.cgroup(sandbox.instanceId));
    await this.sandboxes.connections.afterThaw(sandbox);
    return { needsRestoreDuties: false };
  }

  readDisk<T>(folder: string, rootfs: string, work: (files: DiskFiles) => Promise<T>): Promise<T> {
    return readDisk(folder, rootfs, this.inputs.room.reserve.claimedPath, work);
  }

  /** How the memory in the folder is to be loaded. */
  async planLoad(sandbox: Sandbox, folder: string): Promise<Image> {
    const [loadBytes, pages] = await Promise.all([
      bytesToLoad(folder),
      unlessMissing(stat(join(folder, PAGES_FILE))),
    ]);
    return { folder, loadBytes, lentBytes: loanToLoad(sandbox, pages?.size ?? 0) };
  }

  async neverRan(instanceId: string): Promise<boolean> {
    return isInStandby(this.paths.runDir(instanceId)) || this.sandboxes.neverRan(instanceId);
  }
}

/** For a sandbox that outlives its save. To write its kernel's state, gVisor builds the same objects as to read it. */
export async function grantForState(dir: RunDir, folder: string): Promise<void> {
  const bytes = await bytesToLoad(folder);
  if (bytes > SPARE_BYTES) await grant(dir, bytes);
}

/**
 * Takes back what a save was allowed, before the guest can use it. If the sandbox does not fit its limit
 * yet, a later review of the loan sees to that.
 */
export async function endSave(sandbox: Sandbox, paths: Paths): Promise<void> {
  await paths.servedDisk(sandbox.instanceId).onShortage("wait");
  const limits = hostLimits(sandbox, await grantedBytes(paths.runDir(sandbox.instanceId)));
  await paths.cgroup(sandbox.instanceId).tryToLimitMemory(limits);
}
