import { join } from "node:path";
import { create } from "@bufbuild/protobuf";
import { hasErrno } from "../../core/errors.js";
import { ServedDisk } from "../../disks/served-disk.js";
import { type Usage, UsageSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { Cgroup } from "../../host/cgroup.js";
import { namesIn, remove } from "../../host/files.js";
import { pollUntil } from "../../host/processes.js";
import { sizeOf } from "../../host/space.js";
import type { Holding } from "../runtime.js";
import { DISK_FILE, Disk } from "./disk.js";
import { RunDir } from "./run-dir.js";

const RUN_ROOT = "/run/barista";
const CGROUP_PARENT = "barista";

/** Where the instances of one runtime are, if its sandboxes are processes of this host. */
export class Paths {
  readonly #prefix: string;

  constructor(
    /** Outside the data directory, this tells its sandboxes from all others. It holds the node's id. */
    owner: string,
    private readonly instancesDir: string,
  ) {
    this.#prefix = `${owner}.`;
  }

  folder(instanceId: string): string {
    return join(this.instancesDir, instanceId);
  }

  disk(instanceId: string): Disk {
    return new Disk(join(this.folder(instanceId), DISK_FILE));
  }

  servedDisk(instanceId: string): ServedDisk {
    return new ServedDisk(this.disk(instanceId).path, this.runDir(instanceId).path);
  }

  runDir(instanceId: string): RunDir {
    return new RunDir(join(RUN_ROOT, this.#prefix + instanceId));
  }

  cgroup(instanceId: string): Cgroup {
    return new Cgroup(CGROUP_PARENT, this.#prefix + instanceId);
  }

  async isAlive(instanceId: string): Promise<boolean> {
    const pid = await this.runDir(instanceId).pid("sandbox");
    if (pid === undefined || !(await this.cgroup(instanceId).pids()).includes(pid)) return false;
    // A guest whose disk server was killed counts as dead, because its writes no longer reach the disk.
    return !(await this.servedDisk(instanceId).isLost());
  }

  async usage(instanceId: string): Promise<Usage> {
    const disk = await sizeOf(this.disk(instanceId).path);
    return create(UsageSchema, { ...(await this.cgroup(instanceId).usage()), disk });
  }

  /** Removes what is left of a sandbox whose processes have been ended, and makes its disk durable. */
  async cleanUp(instanceId: string): Promise<void> {
    const removeCgroup = () =>
      this.cgroup(instanceId)
        .remove()
        .then(
          () => true,
          (error) => (hasErrno(error, "EBUSY") ? false : Promise.reject(error)),
        );
    await pollUntil("the sandbox's cgroup to empty", 60_000, removeCgroup);
    await this.servedDisk(instanceId).untilClosed();
    await Promise.all([this.disk(instanceId).sync(), remove(this.runDir(instanceId).path)]);
  }

  async list(): Promise<Holding[]> {
    const names = [...(await namesIn(RUN_ROOT)), ...(await Cgroup.namesUnder(CGROUP_PARENT))];
    const own = names.filter((name) => name.startsWith(this.#prefix));
    const sandboxes = new Set(own.map((name) => name.slice(this.#prefix.length)));
    const all = new Set([...sandboxes, ...(await namesIn(this.instancesDir))]);
    return [...all].map((instanceId) => ({ instanceId, hasSandbox: sandboxes.has(instanceId) }));
  }
}
