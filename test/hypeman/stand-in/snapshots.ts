import { link, mkdir, stat } from "node:fs/promises";
import { join } from "node:path";
import type { Snapshot } from "@onkernel/hypeman/resources/snapshots";
import { z } from "zod";
import { namesIn, remove } from "../../../src/host/files.js";
import { run } from "../../../src/host/programs.js";
import { DISK_FILE, untilDetached } from "./disk.js";
import { filtered, nameSchema, newId, now, parse, tagsSchema } from "./fields.js";
import type { Instances } from "./instances.js";
import {
  ApiError,
  badRequest,
  internalError,
  NO_CONTENT,
  notFound,
  type Routes,
  reply,
} from "./route.js";
import { type Switches, take } from "./switches.js";
import { type Command, MEMORY_DIR, type Vm } from "./vm.js";

const captureSchema = z.object({
  kind: z.enum(["Standby", "Stopped"]),
  name: nameSchema.optional(),
  tags: tagsSchema.default({}),
});
const restoreSchema = z.object({
  target_state: z.enum(["Stopped", "Standby", "Running"]).optional(),
});

interface Saved {
  snapshot: Snapshot;
  dir: string;
  command: Command;
}

/** Snapshots outlive their instances. The image that a standby leaves is not one of them. */
export class Snapshots {
  readonly #saved = new Map<string, Saved>();

  constructor(
    private readonly dir: string,
    private readonly instances: Instances,
    private readonly switches: Switches,
  ) {}

  readonly routes: Routes = {
    "POST /instances/*/snapshots": async ({ body }, key) => {
      const request = parse(captureSchema, body);
      const vm = this.instances.find(key);
      return reply(await vm.inTurn(() => this.#capture(vm, request)), 201);
    },
    "POST /instances/*/snapshots/*/restore": ({ body }, key, id) => {
      const { target_state } = parse(restoreSchema, body);
      const saved = this.#find(id);
      return this.instances.change(key, "restore a snapshot", ["Stopped", "Standby"], (vm) =>
        restore(vm, saved, this.switches, target_state),
      );
    },
    "GET /snapshots": ({ query }) =>
      reply(filtered(this.#all(), query, ["source_instance_id", "kind", "name"])),
    "GET /snapshots/*": (_, id) => reply(this.#find(id).snapshot),
    "DELETE /snapshots/*": async (_, id) => {
      const { dir } = this.#find(id);
      this.#saved.delete(id);
      await remove(dir);
      return NO_CONTENT;
    },
  };

  #all(): Snapshot[] {
    return [...this.#saved.values()].map(({ snapshot }) => snapshot);
  }

  #find(id: string): Saved {
    const saved = this.#saved.get(id);
    if (!saved) throw notFound("snapshot");
    return saved;
  }

  async #capture(vm: Vm, request: z.infer<typeof captureSchema>): Promise<Snapshot> {
    const { kind, name = null, tags } = request;
    if (this.switches.withoutSnapshots) throw new ApiError(501, "not_supported", "no snapshots");
    if (vm.request.volumes.some(({ readonly }) => !readonly)) {
      throw new ApiError(
        501,
        "not_supported",
        "an instance with a writable volume has no snapshots",
      );
    }
    if (name && this.#all().some((one) => one.source_instance_id === vm.id && one.name === name)) {
      throw new ApiError(409, "conflict", `the instance has a snapshot named ${name}`);
    }
    if (kind === "Stopped") vm.refuseUnless("capture the disk", "Stopped");
    else vm.refuseUnless("capture the memory", "Running", "Standby");

    const id = newId();
    const dir = join(this.dir, id);
    // hypeman has no live capture: a running source goes through a standby and a restore.
    const wasRunning = vm.state === "Running";
    if (wasRunning) await vm.standby();
    const sizeBytes = await copyPayload(vm.dir, dir);
    if (wasRunning) await vm.restore();

    const snapshot: Snapshot = {
      ...{ id, kind, name, tags },
      created_at: now(),
      size_bytes: sizeBytes,
      compression_state: "none",
      source_instance_id: vm.id,
      source_instance_name: vm.name,
      source_hypervisor: vm.request.hypervisor,
    };
    this.#saved.set(id, { snapshot, dir, command: vm.command });
    return snapshot;
  }
}

async function restore(
  vm: Vm,
  { snapshot, dir, command }: Saved,
  switches: Switches,
  targetState?: string,
) {
  const hasMemory = snapshot.kind === "Standby";
  const target = targetState ?? (hasMemory ? "Running" : "Stopped");
  if (snapshot.source_instance_id !== vm.id) throw badRequest("the snapshot is another instance's");
  if (target === "Standby" && !hasMemory) throw badRequest("the snapshot has no memory");

  await vm.dropMemory();
  await untilDetached(join(vm.dir, DISK_FILE));
  await remove(join(vm.dir, DISK_FILE));
  if (take(switches, "failNextCopyBack")) throw internalError("failed to restore snapshot");
  await copyPayload(dir, vm.dir);
  vm.command = command;
  vm.hasMemory = hasMemory;
  if (target === "Stopped") await vm.dropMemory();
  if (target === "Running") await (hasMemory ? vm.restore() : vm.boot());
}

/** Copies a disk, and a memory image if there is one, and gives the space that they take. */
async function copyPayload(from: string, to: string): Promise<number> {
  await Promise.all([from, to].map((dir) => untilDetached(join(dir, DISK_FILE))));
  const memory = (await namesIn(join(from, MEMORY_DIR))).map((name) => join(MEMORY_DIR, name));
  await mkdir(memory.length > 0 ? join(to, MEMORY_DIR) : to, { recursive: true });
  await run("cp", ["--sparse=always", join(from, DISK_FILE), join(to, DISK_FILE)]);
  // Nothing changes a memory image, so its copies can share their files.
  await Promise.all(memory.map((file) => link(join(from, file), join(to, file))));
  const stats = await Promise.all([DISK_FILE, ...memory].map((file) => stat(join(to, file))));
  return stats.reduce((bytes, { blocks }) => bytes + blocks * 512, 0);
}
