import type { BundleStore } from "../../bundles/index.js";
import { allEnded } from "../../core/all-ended.js";
import { milestone } from "../../core/milestones.js";
import { required } from "../../core/required.js";
import { bytesToWriteOut } from "../limits.js";
import type { RuntimeSnapshots, Sandbox, Saved, SavePurpose, Thawed } from "../runtime.js";
import { traitsOf } from "./bundle.js";
import { bytesToLoad, bytesToSave, explainDeletedPipe, tmpfsBytes } from "./deleted-files.js";
import { syncDisk, unwrittenBytes } from "./disk.js";
import type { Launch } from "./launcher.js";
import { type Guards, needsGuards } from "./legacy/guards.js";
import { hostLimits } from "./limits.js";
import { grant, grantedBytes, reviewLoan, SPARE_BYTES } from "./memory-loan.js";
import type { RunscSandboxes } from "./sandboxes.js";
import { Saver, thaw } from "./saver.js";

/** Saves and restores the memory and the disks of gVisor sandboxes. */
export class RunscSnapshots implements RuntimeSnapshots {
  readonly bytesToPause = bytesToWriteOut;

  constructor(
    private readonly sandboxes: RunscSandboxes,
    private readonly bundles: BundleStore,
    private readonly guards: Guards,
  ) {}

  hasBundle(bundleRef: string): boolean {
    return this.bundles.has(bundleRef);
  }

  bytesFreedByRestore(savedBytes: number): number {
    return savedBytes;
  }

  async bytesToCopy({ instanceId }: Sandbox): Promise<number> {
    const { places } = this.sandboxes;
    const dir = places.runDir(instanceId);
    const { memoryBytes, disk } = await places.usage(instanceId);
    // What the disk has yet to get takes room there, and again in the copy.
    const unwritten = await unwrittenBytes(dir, places.disk(instanceId).path);
    const inTmpfs = await tmpfsBytes(dir);
    return Number(memoryBytes + (disk?.allocatedBytes ?? 0n)) + 2 * unwritten + inTmpfs;
  }

  async save(
    sandbox: Sandbox,
    folder: string,
    purpose: SavePurpose,
    signal: AbortSignal,
  ): Promise<Saved> {
    const isPause = purpose === "pause";
    const { places, connections } = this.sandboxes;
    const dir = places.runDir(sandbox.instanceId);
    const disk = places.servedDisk(sandbox.instanceId);
    // A guest cannot be frozen while it waits for memory, or in the middle of a write that waits.
    await reviewLoan(sandbox, places);
    await disk.onShortage("take");
    await disk.untilNoneWaits();
    // The image counts against the sandbox's limit until it is on disk.
    const imageBytes = Number(hostLimits(sandbox).memoryBytes);
    const lend = (bytes: number) =>
      places.cgroup(sandbox.instanceId).limitMemory(hostLimits(sandbox, bytes));
    // A guest that still ran would fill the loan with cached writes, which the reserve has no room for.
    const saver = new Saver(dir, folder, signal, () => lend(imageBytes));
    const { release, keepsConnections } = await traitsOf(this.bundles, sandbox.bundleRef);
    if (needsGuards(release)) {
      await this.guards.save(saver, sandbox.address, signal);
    } else {
      await saver.freeze();
      const forDeletedFiles = await bytesToSave(dir);
      if (forDeletedFiles > 0)
        await allEnded([lend(imageBytes + forDeletedFiles), grant(dir, forDeletedFiles)]);
      if (isPause && !keepsConnections) await connections.resetNow(sandbox, signal);
      // gVisor's network runs on while it is frozen, so connections are listed on both sides of the write.
      await allEnded([connections.note(sandbox), saver.write().catch(explainDeletedPipe)]);
      await connections.save(sandbox, folder);
    }
    // To write its kernel's state, gVisor builds the same objects as to read it.
    const forState = isPause ? 0 : await bytesToLoad(folder);
    if (forState > SPARE_BYTES) await grant(dir, forState);
    milestone("Its state is checked, and on the old gVisor repaired");
    const holder = required(await dir.pid("holder"), "the sandbox's holder");
    await disk.unlessStuck(syncDisk(dir, holder));
    await disk.checkNotLost();
    return {};
  }

  async thaw(sandbox: Sandbox): Promise<Thawed> {
    const { places } = this.sandboxes;
    try {
      // A guest that ran first could take the room that was lent for the save. What does not fit
      // now is taken back later.
      const limits = hostLimits(sandbox, await grantedBytes(places.runDir(sandbox.instanceId)));
      await places.cgroup(sandbox.instanceId).tryToLimitMemory(limits);
    } finally {
      await places.servedDisk(sandbox.instanceId).onShortage("wait");
      await thaw(places.runDir(sandbox.instanceId));
    }
    await this.sandboxes.connections.afterThaw(sandbox);
    return { needsRestoreDuties: false };
  }

  /** How the memory in the folder is to be loaded. */
  async planLoad(sandbox: Sandbox, folder: string): Promise<Launch["image"]> {
    const { backgroundRestore } = await traitsOf(this.bundles, sandbox.bundleRef);
    const flags = backgroundRestore ? ["-background"] : [];
    const loadBytes = await bytesToLoad(folder);
    return { folder, flags, loadBytes };
  }

  neverRan(instanceId: string): Promise<boolean> {
    return this.sandboxes.neverRan(instanceId);
  }

  copyDisk(instanceId: string, folder: string, signal: AbortSignal): Promise<void> {
    return this.sandboxes.places.disk(instanceId).copyTo(folder, signal);
  }

  takeDisk(instanceId: string, folder: string): Promise<void> {
    return this.sandboxes.places.disk(instanceId).takeFrom(folder);
  }
}
