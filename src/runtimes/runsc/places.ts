import { join } from "node:path";
import { Cgroup } from "../../host/cgroup.js";
import { namesIn } from "../../host/files.js";
import type { Holding } from "../runtime.js";
import { DISK_FILE } from "./disk.js";
import { RunDir } from "./run-dir.js";

const RUN_ROOT = "/run/barista";
const CGROUP_PARENT = "barista";

/** Where one node's instances are on the host. Outside its data directory, names carry the node's id. */
export class Places {
  readonly #prefix: string;

  constructor(
    nodeId: string,
    private readonly instancesDir: string,
  ) {
    this.#prefix = `${nodeId}.`;
  }

  folder(instanceId: string): string {
    return join(this.instancesDir, instanceId);
  }

  disk(instanceId: string): string {
    return join(this.folder(instanceId), DISK_FILE);
  }

  runDir(instanceId: string): RunDir {
    return new RunDir(join(RUN_ROOT, this.#prefix + instanceId));
  }

  cgroup(instanceId: string): Cgroup {
    return new Cgroup(CGROUP_PARENT, this.#prefix + instanceId);
  }

  async list(): Promise<Holding[]> {
    const names = [...(await namesIn(RUN_ROOT)), ...(await Cgroup.namesUnder(CGROUP_PARENT))];
    const own = names.filter((name) => name.startsWith(this.#prefix));
    const sandboxes = new Set(own.map((name) => name.slice(this.#prefix.length)));
    const all = new Set([...sandboxes, ...(await namesIn(this.instancesDir))]);
    return [...all].map((instanceId) => ({ instanceId, hasSandbox: sandboxes.has(instanceId) }));
  }
}
