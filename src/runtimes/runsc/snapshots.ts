import { existsSync } from "node:fs";
import { rename } from "node:fs/promises";
import { join } from "node:path";
import type { BundleStore } from "../../bundles/index.js";
import { BaristaError } from "../../core/errors.js";
import { required } from "../../core/required.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { syncPath, unlessMissing } from "../../host/files.js";
import { copySparse } from "../../host/space.js";
import { USED_MARK } from "../../snapshots/snapshot-store.js";
import type { RuntimeSnapshots, Sandbox } from "../runtime.js";
import { traitsOf } from "./bundle.js";
import { DISK_FILE, syncDisk } from "./disk.js";
import { type Guards, needsGuards } from "./legacy/guards.js";
import { hostLimits } from "./limits.js";
import type { RunscSandboxes } from "./sandboxes.js";
import { Saver, thaw } from "./saver.js";

/** Saves and restores the memory and the disks of gVisor sandboxes. */
export class RunscSnapshots implements RuntimeSnapshots {
  constructor(
    private readonly sandboxes: RunscSandboxes,
    private readonly bundles: BundleStore,
    private readonly guards: Guards,
  ) {}

  hasBundle(bundleRef: string): boolean {
    return this.bundles.has(bundleRef);
  }

  async save(sandbox: Sandbox, folder: string, signal: AbortSignal): Promise<void> {
    const { places } = this.sandboxes;
    const dir = places.runDir(sandbox.instanceId);
    const saver = new Saver(dir, folder, signal);
    // The image counts against the sandbox's limit until it is on disk.
    await places.cgroup(sandbox.instanceId).limitMemory(2n * hostLimits(sandbox).memoryBytes);
    if (needsGuards((await traitsOf(this.bundles, sandbox.bundleRef)).release)) {
      await this.guards.save(saver, sandbox.address, signal);
    } else {
      await saver.freeze();
      await saver.write();
    }
    await syncDisk(dir, required(await dir.pid("holder"), "the sandbox's holder"));
  }

  async thaw(sandbox: Sandbox): Promise<void> {
    const { places } = this.sandboxes;
    try {
      // A guest that ran first could take the room that was lent for the save, and keep it.
      await places.cgroup(sandbox.instanceId).limitMemory(hostLimits(sandbox).memoryBytes);
    } finally {
      await thaw(places.runDir(sandbox.instanceId));
    }
  }

  async restore(sandbox: Sandbox, folder: string, signal: AbortSignal): Promise<void> {
    const mark = join(folder, USED_MARK);
    const adopted = await this.sandboxes.adopt(sandbox.instanceId);
    if (existsSync(mark)) {
      if (adopted) return;
      const message = "The memory has already run once, and that sandbox is gone.";
      throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
    }
    const { backgroundRestore } = await traitsOf(this.bundles, sandbox.bundleRef);
    const flags = backgroundRestore ? ["-background"] : [];
    await this.sandboxes.launch(sandbox, { folder, mark, flags }, signal);
  }

  copyDisk(instanceId: string, folder: string, signal: AbortSignal): Promise<void> {
    return copySparse(this.sandboxes.places.disk(instanceId), join(folder, DISK_FILE), signal);
  }

  async takeDisk(instanceId: string, folder: string): Promise<void> {
    const { places } = this.sandboxes;
    await unlessMissing(rename(join(folder, DISK_FILE), places.disk(instanceId)));
    await Promise.all([syncPath(places.folder(instanceId)), syncPath(folder)]);
  }
}
