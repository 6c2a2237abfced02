// A volume is a disk like an instance's. Its writer has that very disk. Each reader has a view: the
// sealed layers as they were when it began, under a top of its own.
import { existsSync, lstatSync, readlinkSync } from "node:fs";
import { mkdir, symlink } from "node:fs/promises";
import { dirname, join } from "node:path";
import { Turns } from "../core/turns.js";
import { readChain } from "../disks/chain.js";
import { adopt, sealInto } from "../disks/chain-changes.js";
import { SOCKET_FILE } from "../disks/control-files.js";
import { withLock } from "../disks/folder-lock.js";
import { formatDisk } from "../disks/format.js";
import { type Tidying, tidy } from "../disks/tidy.js";
import type { Volume } from "../gen/barista/node/v1alpha1/volumes_pb.js";
import { remove, renameDurably, syncPath } from "../host/files.js";

/** The folder of the file system that instances see, so that they see no lost+found. */
export const FILES_FOLDER = "files";
export const VOLUME_FOLDERS = { [FILES_FOLDER]: 0o777 };
/** Leads to the files of the writer's server, for as long as there is one. */
const SERVER_LINK = "server";

export type VolumeName = Pick<Volume, "project" | "name">;

export class VolumeStore {
  /** A merge must not meet the removal of its folder. */
  readonly #turns = new Turns();

  constructor(private readonly dir: string) {}

  /** A project's name has no dot. */
  folder({ project, name }: VolumeName): string {
    return join(this.dir, `${project}.${name}`);
  }

  /** Files that are there already are kept. Any user of an instance may write to a new volume. */
  async create(volume: VolumeName, sizeMib: bigint, signal: AbortSignal): Promise<void> {
    if (readChain(this.folder(volume))) return;
    await mkdir(this.dir, { recursive: true, mode: 0o700 });
    await syncPath(dirname(this.dir));
    await formatDisk(this.folder(volume), sizeMib, VOLUME_FOLDERS, signal);
  }

  remove(volume: VolumeName): Promise<void> {
    const folder = this.folder(volume);
    return this.#turns.take(folder, async () => {
      if (!existsSync(folder)) return;
      await remove(folder);
      await syncPath(this.dir);
    });
  }

  /** Notes where the writer's server will be, so that it can be asked to lend the disk. */
  async noteServer(volume: VolumeName, serverDir: string): Promise<void> {
    const link = join(this.folder(volume), SERVER_LINK);
    await remove(link);
    await symlink(serverDir, link);
  }

  /** Makes a reader's view in the folder `to`, which is durable, and is either whole or absent. */
  async makeView(volume: VolumeName, to: string): Promise<void> {
    const [sealed, draft] = [`${to}.sealed`, `${to}.draft`];
    for (const path of [sealed, draft]) {
      await remove(path);
      await mkdir(path, { recursive: true });
    }
    await this.sealInto(volume, sealed);
    await adopt(draft, sealed);
    await renameDurably(draft, to);
    await Promise.all([syncPath(dirname(dirname(to))), remove(sealed)]);
  }

  /** The journal may have lost a volume whose files are here. */
  hasFiles(volume: VolumeName): boolean {
    return existsSync(this.folder(volume));
  }

  /** Seals what the volume holds now, and gives that to the empty folder `to`. */
  sealInto(volume: VolumeName, to: string): Promise<void> {
    const folder = this.folder(volume);
    return withLock(folder, this.#socketOf(folder), () => sealInto(folder, to));
  }

  /** Gives a volume that has no files yet the durable disk in a folder. */
  async adopt(volume: VolumeName, from: string): Promise<void> {
    const folder = this.folder(volume);
    if (readChain(folder)) return;
    await mkdir(folder, { recursive: true, mode: 0o700 });
    await adopt(folder, from);
    await Promise.all([syncPath(this.dir), syncPath(dirname(this.dir))]);
  }

  /** Merges the layers that views have left. */
  tidy(volume: VolumeName, tidying: Tidying): Promise<void> {
    const folder = this.folder(volume);
    return this.#turns.take(folder, () => tidy(folder, this.#socketOf(folder), tidying));
  }

  #socketOf(folder: string): string {
    // By way of the link, the path could be too long for a socket.
    const link = join(folder, SERVER_LINK);
    return join(
      lstatSync(link, { throwIfNoEntry: false }) ? readlinkSync(link) : link,
      SOCKET_FILE,
    );
  }
}
