import { closeSync, existsSync } from "node:fs";
import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { BaristaError, hasErrno, invalid } from "../../../core/errors.js";
import { required } from "../../../core/required.js";
import { openDisk } from "../../../disks/mounted-disk.js";
import { ServedDisk, VOLUME_SERVERS } from "../../../disks/served-disk.js";
import { ErrorReason } from "../../../gen/barista/node/v1alpha1/node_pb.js";
import type { Mount } from "../../../gen/barista/node/v1alpha1/volumes_pb.js";
import { readIfPresent, remove, unlessMissing } from "../../../host/files.js";
import {
  allowWrites,
  cloneFolder,
  letGo,
  MS,
  mountIn,
  restrictionsOf,
  seenBy,
} from "../../../host/mounts.js";
import { openFolderBelow } from "../../../host/open-folder.js";
import { FILES_FOLDER } from "../../../volumes/volume-store.js";
import { VIEWS_FOLDER } from "../../local/disk.js";
import type { LocalBootInputs } from "../../local/local-runtime.js";
import type { Paths } from "../../local/paths.js";
import type { RunDir } from "../../local/run-dir.js";
import type { Sandbox, Started } from "../../runtime.js";
import type { Traits } from "../bundle.js";
import { MOUNTS_FOLDER, offersMounts } from "../config.js";
import { volumeFolder } from "../disk.js";
import { HELD_FILES, type HeldFile, parseHeldFiles } from "./held-files.js";
import { StandIns } from "./stand-ins.js";

const STAND_INS_FILE = "stand-ins-1.json";
/** In the run folder: how the restore falls short, for whichever node lets the sandbox go. */
const SHORTFALL_FILE = "mounts-shortfall";
const MAX_NAMED = 3;
/** Enough for the deleted files that a save can hold, which a restore writes out again. */
const SCRATCH_LIMITS = "size=128m,nr_inodes=100k";

/** One sandbox's volumes and host folders. They are mounted in its launcher's namespace alone. */
export class SandboxMounts {
  readonly #dir: RunDir;
  readonly #standIns: StandIns;

  constructor(
    private readonly sandbox: Sandbox,
    private readonly paths: Paths,
    private readonly inputs: Pick<LocalBootInputs, "volumes" | "room">,
  ) {
    this.#dir = paths.runDir(sandbox.instanceId);
    const listPath = join(paths.folder(sandbox.instanceId), STAND_INS_FILE);
    this.#standIns = new StandIns(listPath, (index) => this.#open(Number(index)));
  }

  /** Comes before `mount`, and before anything is taken that other starts could be waiting for. */
  async awaitTurn(memory: string): Promise<void> {
    const areShared = this.sandbox.mounts.some(({ source }) => source.case === "hostPath");
    const held = areShared && (await readIfPresent(join(memory, HELD_FILES)));
    if (held && held !== "[]") await this.#standIns.takeTurn();
  }

  /** `memory` is the folder of the memory that is to be restored, which then finds all that it holds. */
  async mount(namespaceFd: number, traits: Traits, memory?: string): Promise<void> {
    const { mounts, instanceId } = this.sandbox;
    if (!offersMounts(traits)) {
      const message =
        "The memory was saved by an earlier release, and cannot be given a mount. Make the template again, or start from the image.";
      throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
    }
    if (!memory) await remove(join(this.paths.folder(instanceId), VIEWS_FOLDER));
    const shortfalls: string[] = [];
    for (const [index, mount] of mounts.entries()) {
      const { source } = mount;
      await mkdir(this.#target(index));
      if (source.case === "volume") {
        await this.#mountVolume(namespaceFd, index, mount);
      } else if (!(await this.#mountFolder(namespaceFd, index, mount))) {
        const gone = `host folder "${source.value}" is gone, or its path now has a symlink`;
        if (!memory) throw invalid(`The ${gone}. Put it back.`);
        await this.#mountScratch(namespaceFd, index, mount);
        shortfalls.push(
          `the ${gone}, so ${mount.path} is empty, and keeps nothing that is written`,
        );
      }
    }
    const held = memory && (await readIfPresent(join(memory, HELD_FILES)));
    const gone = await this.#standIns.place(parseHeldFiles(held || "[]", mounts.length));
    if (gone.length > 0) shortfalls.push(this.#describe(gone));
    await writeFile(this.#dir.file(SHORTFALL_FILE), shortfalls.join("; "));
  }

  /** What a sandbox that has been told to go is left with. */
  async outcome(): Promise<Pick<Started, "shortfall" | "standIns">> {
    const paths = (await this.#standIns.placed()).map((it) => this.#pathInGuest(it));
    return {
      shortfall: await readIfPresent(this.#dir.file(SHORTFALL_FILE)),
      standIns: paths.length > 0 ? { paths, clear: () => this.#standIns.clear() } : undefined,
    };
  }

  /** Follows a start that has failed. The next one clears what this cannot. */
  abandon(): Promise<void> {
    return this.#standIns.clear().catch(() => {});
  }

  async #mountVolume(namespaceFd: number, index: number, mount: Mount): Promise<void> {
    const { volumes, room } = this.inputs;
    const { project, instanceId } = this.sandbox;
    const volume = { project, name: mount.source.value ?? "" };
    const view = join(this.paths.folder(instanceId), VIEWS_FOLDER, String(index));
    const serverDir = this.#dir.file(`${VOLUME_SERVERS}/${index}`);
    const target = volumeFolder(this.#dir, index);
    await mkdir(serverDir, { recursive: true });
    await mkdir(target);
    if (!mount.readOnly) await volumes.noteServer(volume, serverDir);
    else if (!existsSync(view)) await volumes.makeView(volume, view);
    const disk = new ServedDisk(mount.readOnly ? view : volumes.folder(volume), serverDir);
    const deviceFd = await disk.openDevice(room.reserve.claimedPath);
    const fd = await openDisk(deviceFd).finally(() => closeSync(deviceFd));
    await mountIn(namespaceFd, [
      { fd, target },
      { source: join(target, FILES_FOLDER), target: this.#target(index), flags: MS.bind },
      ...this.#restrictions(index, mount.readOnly ? MS.readOnly : 0),
    ]).finally(() => letGo(fd));
  }

  /** Says whether the folder is there. */
  async #mountFolder(namespaceFd: number, index: number, mount: Mount): Promise<boolean> {
    const folder = await openHostFolder(mount.source.value ?? "");
    if (!folder) return false;
    try {
      const flags = restrictionsOf(folder.fd) | (mount.readOnly ? MS.readOnly : 0);
      const fd = cloneFolder(folder.fd);
      await mountIn(namespaceFd, [
        { fd, target: this.#target(index) },
        ...this.#restrictions(index, flags),
      ]).finally(() => letGo(fd));
    } finally {
      await folder.close();
    }
    return true;
  }

  /** A restore fails unless it can open again for writing what a process had open so. */
  async #mountScratch(namespaceFd: number, index: number, { readOnly }: Mount): Promise<void> {
    const scratch = this.#scratch(index);
    await mkdir(scratch);
    await mountIn(namespaceFd, [
      { source: "gone", type: "tmpfs", target: scratch, flags: 0, options: SCRATCH_LIMITS },
      { source: scratch, target: this.#target(index), flags: MS.bind },
      ...this.#restrictions(index, readOnly ? MS.readOnly : 0),
    ]);
  }

  #restrictions(index: number, more: number) {
    const flags = MS.remount | MS.bind | MS.noSuid | MS.noDev | more;
    const target = this.#target(index);
    // What the host mounts below its folder later would come without these flags.
    return [
      { source: "", target, flags: MS.private },
      { source: "", target, flags },
    ];
  }

  /** The node sees what the guest does, and may write there also where the guest may not. */
  async #open(index: number) {
    const { source } = required(this.sandbox.mounts[index], "the mount of a held file");
    const isScratch = existsSync(this.#scratch(index));
    if (source.case === "hostPath" && !isScratch) return openWithoutInnerMounts(source.value);
    const path = isScratch
      ? this.#scratch(index)
      : join(volumeFolder(this.#dir, index), FILES_FOLDER);
    const holder = await this.#dir.pid("holder");
    return holder ? unlessMissing(openFolderBelow(seenBy(holder, path), [])) : undefined;
  }

  #describe(gone: HeldFile[]): string {
    const named = gone.slice(0, MAX_NAMED).map((it) => JSON.stringify(`${this.#pathInGuest(it)}`));
    const more = gone.length > MAX_NAMED ? ` and ${gone.length - MAX_NAMED} more` : "";
    return `processes hold ${named.join(", ")}${more}, which went while the memory was saved, and find them empty and deleted`;
  }

  #pathInGuest({ names: [index, ...names] }: HeldFile): Buffer {
    const top = Buffer.from(`${this.sandbox.mounts[Number(index)]?.path}/`);
    return Buffer.concat([top, Buffer.from(names.join("/"), "latin1")]);
  }

  #target(index: number): string {
    return this.#dir.file(`${MOUNTS_FOLDER}/${index}`);
  }

  #scratch(index: number): string {
    return this.#dir.file(`scratch-${index}`);
  }
}

/** The path had no symlink when it was stored. A guest that has a folder above it could make one. */
function openHostFolder(path: string) {
  return openFolderBelow("/", path.split("/").filter(Boolean)).catch((error) =>
    hasErrno(error, "ENOENT", "ENOTDIR", "ELOOP") ? undefined : Promise.reject(error),
  );
}

async function openWithoutInnerMounts(path: string) {
  const folder = await openHostFolder(path);
  if (!folder) return undefined;
  try {
    const fd = cloneFolder(folder.fd);
    try {
      if (restrictionsOf(folder.fd) & MS.readOnly) allowWrites(fd);
    } catch {
      // That matters only if a stand-in is needed, which then says so.
    }
    return await openFolderBelow(`/proc/self/fd/${fd}/.`, []).finally(() => letGo(fd));
  } finally {
    await folder.close();
  }
}
