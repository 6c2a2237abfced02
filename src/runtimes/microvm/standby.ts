import { stat } from "node:fs/promises";
import { join } from "node:path";
import { unlessMissing } from "../../host/files.js";
import { LocalStandby } from "../local/standby.js";
import type { Sandbox, Thawed } from "../runtime.js";
import type { Machines } from "./machines.js";
import { MEMORY_FILE } from "./memory.js";

/** The machine's own name for its memory, and the pause's. */
const OWN_LINKS = 2;

/** Keeps stopped virtual machines. */
export class MicrovmStandby extends LocalStandby {
  constructor(private readonly machines: Machines) {
    super(machines.paths, machines.connections);
  }

  /** The machine writes to the pause's very file, so it must not run once another snapshot has that too. */
  override async isIntact(sandbox: Sandbox, folder: string): Promise<boolean> {
    const saved = await unlessMissing(stat(join(folder, MEMORY_FILE)));
    const own = await unlessMissing(stat(this.machines.memoryPath(sandbox.instanceId)));
    return own?.nlink === OWN_LINKS && own.ino === saved?.ino && super.isIntact(sandbox, folder);
  }

  protected checkAnswers({ instanceId }: Sandbox, signal: AbortSignal): Promise<void> {
    return this.machines.monitor(instanceId, signal, async () => {});
  }

  protected async thaw(sandbox: Sandbox): Promise<Thawed> {
    await this.machines.thaw(sandbox.instanceId);
    await this.connections.afterThaw(sandbox);
    return { needsRestoreDuties: true };
  }
}
