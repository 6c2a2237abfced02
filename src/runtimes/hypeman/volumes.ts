import { cp, mkdir } from "node:fs/promises";
import { join } from "node:path";
import pLimit from "p-limit";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { writeBootstrap } from "../boot-inputs.js";
import { inScratch } from "../scratch.js";
import { hasStatus, ifPresent, path } from "./api.js";
import { INSTANCE_TAG, type Owner, type Tags, taggedSchema } from "./owner.js";
import { pack } from "./pack.js";

/** The read-only volumes on which a VM gets its agent and its credentials. No call reads one back. */
export class Volumes {
  /** Two uploads with one id spoil each other. */
  readonly #inTurn = pLimit(1);

  constructor(
    private readonly owner: Owner,
    private readonly scratchDir: string,
  ) {}

  /** Returns the id of the volume with a bundle's agent, which all VMs of that bundle share. */
  agent(bundleRef: string, bundlePath: string, signal: AbortSignal): Promise<string> {
    // Bundles share files, and tar takes a new link to one for a change.
    const fill = (dir: string) => cp(join(bundlePath, "guest"), dir, { recursive: true });
    return this.#inTurn(() => this.#ensure(this.#agentId(bundleRef), {}, fill, signal));
  }

  /** Returns the id of the volume with an instance's secrets. A VM's variables are open to all callers. */
  credentials(instanceId: string, bootstrap: Bootstrap, signal: AbortSignal): Promise<string> {
    const fill = async (dir: string) => {
      await mkdir(dir);
      await writeBootstrap(dir, bootstrap);
    };
    return this.#ensure(this.owner.name(instanceId), { [INSTANCE_TAG]: instanceId }, fill, signal);
  }

  removeCredentials(instanceId: string): Promise<void> {
    return this.owner.api.delete(path`/volumes/${this.owner.name(instanceId)}`);
  }

  /** The instances that have credentials there. */
  async instanceIds(): Promise<string[]> {
    return (await this.#list()).flatMap(({ tags }) => tags[INSTANCE_TAG] ?? []);
  }

  /** Removes the agents of other bundles. The daemon refuses for those that a VM still has. */
  async removeOldAgents(bundleRef: string): Promise<void> {
    for (const { id, tags } of await this.#list()) {
      if (tags[INSTANCE_TAG] || id === this.#agentId(bundleRef)) continue;
      await this.owner.api
        .delete(path`/volumes/${id}`)
        .catch((error) => hasStatus(error, 409) || Promise.reject(error));
    }
  }

  #agentId(bundleRef: string): string {
    return this.owner.name(`agent-${bundleRef.slice(0, 20)}`);
  }

  #list() {
    return this.owner.list(taggedSchema, "/volumes");
  }

  async #ensure(
    id: string,
    tags: Tags,
    fill: (dir: string) => Promise<void>,
    signal: AbortSignal,
  ): Promise<string> {
    const { api } = this.owner;
    const exists = () => ifPresent(api.read(taggedSchema, path`/volumes/${id}`, { signal }));
    if (await exists()) return id;
    await inScratch(this.scratchDir, async (dir) => {
      await fill(join(dir, "files"));
      const { gzipped: file } = await pack(join(dir, "files"), dir, signal);
      const query = { id, name: id, size_gb: "1", ...this.owner.query(tags) };
      const call = { method: "POST", query, file, contentType: "application/gzip" } as const;
      await api.send("/volumes/from-archive", { ...call, signal }).catch(async (error) => {
        // An upload of the node before this one may just have ended.
        if (!hasStatus(error, 409, 500) || !(await exists())) throw error;
      });
    });
    return id;
  }
}
