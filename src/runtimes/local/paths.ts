import { randomBytes } from "node:crypto";
import { lstatSync, readlinkSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { create } from "@bufbuild/protobuf";
import { hasErrno } from "../../core/errors.js";
import { ServedDisk } from "../../disks/served-disk.js";
import { type Usage, UsageSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { Cgroup } from "../../host/cgroup.js";
import { namesIn, remove } from "../../host/files.js";
import { RUN_ROOT } from "../../host/machine.js";
import { pollUntil } from "../../host/processes.js";
import type { Holding } from "../runtime.js";
import { Disk } from "./disk.js";
import { RunDir } from "./run-dir.js";

const CGROUP_PARENT = "barista";

const LAUNCHER = "launcher-";

/** Where the processes of one sandbox are. The folder and the cgroup have the same name. */
export interface Place {
  dir: RunDir;
  cgroup: Cgroup;
}

/**
 * Where the instances of one runtime are, if its sandboxes are processes of this host.
 *
 * A sandbox's place is named after its instance, or else after the launcher that was started there before
 * the instance was known. A cgroup cannot be renamed, so the instance's name is then a link to that folder.
 */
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
    // A merge can outlast a pause and a resume, and the link then leads it to the new sandbox's server.
    return new Disk(this.folder(instanceId), new RunDir(this.#link(instanceId)));
  }

  servedDisk(instanceId: string): ServedDisk {
    return new ServedDisk(this.folder(instanceId), this.runDir(instanceId).path);
  }

  runDir(instanceId: string): RunDir {
    return this.place(this.#placeName(instanceId)).dir;
  }

  cgroup(instanceId: string): Cgroup {
    return this.place(this.#placeName(instanceId)).cgroup;
  }

  place(name: string): Place {
    return { dir: new RunDir(join(RUN_ROOT, name)), cgroup: new Cgroup(CGROUP_PARENT, name) };
  }

  newLauncherName(): string {
    return this.#prefix + LAUNCHER + randomBytes(6).toString("hex");
  }

  /** Makes a launcher's place the instance's. */
  assign(name: string, instanceId: string): void {
    writeFileSync(this.place(name).dir.file("instance"), instanceId);
    symlinkSync(name, this.#link(instanceId));
  }

  /** Whether the instance has a run folder, or a link to one. */
  hasPlace(instanceId: string): boolean {
    return !!lstatSync(this.#link(instanceId), { throwIfNoEntry: false });
  }

  /** The names of all places that were made for launchers. */
  async launcherNames(): Promise<string[]> {
    return (await this.#names())
      .filter((it) => it.startsWith(LAUNCHER))
      .map((it) => this.#prefix + it);
  }

  /** The names of the places that are some instance's. */
  async assignedNames(): Promise<Set<string>> {
    return new Set((await this.#withSandbox()).map((instanceId) => this.#placeName(instanceId)));
  }

  async isAlive(instanceId: string): Promise<boolean> {
    const pid = await this.runDir(instanceId).pid("sandbox");
    if (pid === undefined || !(await this.cgroup(instanceId).pids()).includes(pid)) return false;
    // A guest whose disk server was killed counts as dead, because its writes no longer reach the disk.
    return !(await this.servedDisk(instanceId).isLost());
  }

  async usage(instanceId: string): Promise<Usage> {
    const disk = await this.disk(instanceId).size();
    return create(UsageSchema, { ...(await this.cgroup(instanceId).usage()), disk });
  }

  /** Removes what is left of a sandbox whose processes have been ended, and makes its disk durable. */
  async cleanUp(instanceId: string): Promise<void> {
    const { dir, cgroup } = this.place(this.#placeName(instanceId));
    await removeOnceEmpty(cgroup);
    await this.servedDisk(instanceId).untilClosed();
    const removeFolder = () => remove(this.#link(instanceId)).then(() => remove(dir.path));
    await Promise.all([this.disk(instanceId).sync(), removeFolder()]);
  }

  /** Likewise for a place that is no instance's. */
  async removePlace(name: string): Promise<void> {
    const { dir, cgroup } = this.place(name);
    await removeOnceEmpty(cgroup);
    await remove(dir.path);
  }

  async list(): Promise<Holding[]> {
    const sandboxes = new Set(await this.#withSandbox());
    const all = new Set([...sandboxes, ...(await namesIn(this.instancesDir))]);
    return [...all].map((instanceId) => ({ instanceId, hasSandbox: sandboxes.has(instanceId) }));
  }

  async #withSandbox(): Promise<string[]> {
    return (await this.#names()).filter((name) => !name.startsWith(LAUNCHER));
  }

  /** The names of the owner's folders, links and cgroups, without the prefix. */
  async #names(): Promise<string[]> {
    const names = new Set([
      ...(await namesIn(RUN_ROOT)),
      ...(await Cgroup.namesUnder(CGROUP_PARENT)),
    ]);
    const own = [...names].filter((name) => name.startsWith(this.#prefix));
    return own.map((name) => name.slice(this.#prefix.length));
  }

  #placeName(instanceId: string): string {
    try {
      return readlinkSync(this.#link(instanceId));
    } catch (error) {
      if (!hasErrno(error, "ENOENT", "EINVAL")) throw error;
      return this.#prefix + instanceId;
    }
  }

  #link(instanceId: string): string {
    return join(RUN_ROOT, this.#prefix + instanceId);
  }
}

function removeOnceEmpty(cgroup: Cgroup): Promise<void> {
  return pollUntil("the sandbox's cgroup to empty", 60_000, () =>
    cgroup.remove().then(
      () => true,
      (error) => (hasErrno(error, "EBUSY") ? false : Promise.reject(error)),
    ),
  );
}
