import { LocalStandby } from "../local/standby.js";
import type { Sandbox, Thawed } from "../runtime.js";
import { checkAnswers, thaw } from "./freezer.js";
import { endSave, grantForState } from "./snapshots.js";

/** Keeps frozen gVisor sandboxes. */
export class RunscStandby extends LocalStandby {
  override async keep(sandbox: Sandbox, folder: string): Promise<void> {
    await grantForState(this.paths.runDir(sandbox.instanceId), folder);
    await endSave(sandbox, this.paths);
    await super.keep(sandbox, folder);
    // Its network runs on, so the resets need not wait for the wake.
    await this.connections.afterThaw(sandbox);
  }

  protected checkAnswers({ instanceId, bundleRef }: Sandbox, signal: AbortSignal): Promise<void> {
    return checkAnswers(this.paths.runDir(instanceId), bundleRef, signal);
  }

  /** gVisor takes the time and its random numbers from the host. */
  protected async thaw({ instanceId }: Sandbox): Promise<Thawed> {
    await thaw(this.paths.runDir(instanceId));
    return { needsRestoreDuties: false };
  }
}
