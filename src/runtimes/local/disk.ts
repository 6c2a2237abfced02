import { existsSync } from "node:fs";
import { mkdir } from "node:fs/promises";
import { dirname, join } from "node:path";
import { allEnded } from "../../core/all-ended.js";
import { BaristaError } from "../../core/errors.js";
import { Turns } from "../../core/turns.js";
import {
  CHAIN_FILE,
  DiskDamage,
  layersOf,
  PLAIN_FILE,
  readChain,
  readWholeChain,
} from "../../disks/chain.js";
import { adopt, sealInto } from "../../disks/chain-changes.js";
import { SOCKET_FILE } from "../../disks/control-files.js";
import { withLock } from "../../disks/folder-lock.js";
import { enlargeDisk, formatDisk } from "../../disks/format.js";
import { type Tidying, tidy } from "../../disks/tidy.js";
import { ErrorReason, type Size } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { namesIn, remove, syncPath, unlessMissing } from "../../host/files.js";
import type { Room } from "../../host/room.js";
import { copySparse, sizeOf } from "../../host/space.js";
import type { Sandbox } from "../runtime.js";
import type { RunDir } from "./run-dir.js";

/** More than a new top and two chains take. */
const SEAL_BYTES = 1 << 20;

/** The mode of `upper` is that of the guest's root folder. */
export const OVERLAY_FOLDERS = { upper: 0o755, work: 0o755 };
/** In an instance's folder, what it has of the volumes that it only reads. */
export const VIEWS_FOLDER = "views";

/** The tidying and the removal of a folder take turns, and a removal cuts the tidying short. */
const turns = new Turns();
const tidyings = new Map<AbortController, string>();

/** An instance's writable files: an ext4 file system that holds the two folders of an overlay. */
export class Disk {
  readonly #plainPath: string;
  readonly #socketPath: string;

  constructor(
    private readonly folder: string,
    private readonly runDir: RunDir,
  ) {
    this.#plainPath = join(folder, PLAIN_FILE);
    this.#socketPath = runDir.file(SOCKET_FILE);
  }

  async ensure({ resources, bundleRef }: Sandbox, signal: AbortSignal): Promise<void> {
    try {
      // Only an instance that was never booted has no bundle, and so nothing on its disk to lose.
      if (bundleRef !== "" || readChain(this.folder)) readWholeChain(this.folder);
      else await formatDisk(this.folder, resources.diskMib, OVERLAY_FOLDERS, signal);
    } catch (error) {
      throw withAdvice(error, "Put it back, or destroy the instance.");
    }
  }

  /** Brings a disk that no sandbox has up to the instance's size. */
  async grow({ resources }: Sandbox, room: Room, signal: AbortSignal): Promise<void> {
    const sizeBytes = Number(resources.diskMib << 20n);
    if ((readChain(this.folder)?.sizeBytes ?? sizeBytes) >= sizeBytes) return;
    await this.#withoutTidying(() => enlargeDisk(this.folder, sizeBytes, room, signal));
  }

  /** It includes the layers that others share, and its apparent size is the one that the guest sees. */
  async size(): Promise<Size> {
    const chain = readChain(this.folder);
    const paths = chain ? layersOf(chain).map((name) => join(this.folder, name)) : [];
    return { ...(await sizeOf(...paths)), apparentBytes: BigInt(chain?.sizeBytes ?? 0) };
  }

  /** The room that `copyTo` needs, if the guest has yet to write out this much. */
  async bytesToCopy(unwrittenBytes: number): Promise<number> {
    if (!this.#isWrittenDirectly()) return SEAL_BYTES + unwrittenBytes;
    return Number((await this.size()).allocatedBytes) + 2 * unwrittenBytes;
  }

  async copyTo(to: string, signal: AbortSignal): Promise<void> {
    if (this.#isWrittenDirectly()) return copySparse(this.#plainPath, join(to, PLAIN_FILE), signal);
    await withLock(this.folder, this.#socketPath, () => sealInto(this.folder, to));
  }

  async takeFrom(from: string): Promise<void> {
    const { folder } = this;
    await mkdir(folder, { recursive: true });
    try {
      if (readChain(from)) {
        await remove(join(folder, VIEWS_FOLDER));
        await withLock(folder, undefined, () => adopt(folder, from));
      }
    } catch (error) {
      throw withAdvice(error, "Use another snapshot.");
    }
    await syncPath(dirname(folder));
    // Once these are gone, a second run finds nothing to take, and keeps what the guest has written.
    await allEnded([CHAIN_FILE, PLAIN_FILE].map((name) => remove(join(from, name))));
    await syncPath(from);
    await allEnded((await namesIn(from)).map((name) => remove(join(from, name))));
  }

  /** For a sandbox without a server, or one whose server was killed. A server syncs as it ends. */
  async sync(): Promise<void> {
    await unlessMissing(syncPath(this.#plainPath));
  }

  async tidy(tidying: Tidying): Promise<void> {
    const removal = new AbortController();
    const signal = AbortSignal.any([tidying.signal, removal.signal]);
    tidyings.set(removal, this.folder);
    try {
      await turns.take(this.folder, () =>
        tidy(this.folder, this.#socketPath, { ...tidying, signal }),
      );
    } catch (error) {
      if (!removal.signal.aborted) throw error;
    } finally {
      tidyings.delete(removal);
    }
  }

  /** Removes the instance's whole folder. */
  remove(): Promise<void> {
    return this.#withoutTidying(() => remove(this.folder));
  }

  #withoutTidying(work: () => Promise<void>): Promise<void> {
    for (const [removal, folder] of tidyings) if (folder === this.folder) removal.abort();
    return turns.take(this.folder, work);
  }

  /** A sandbox that release 0.1.0 started has the plain file itself open, so that cannot be sealed. */
  #isWrittenDirectly(): boolean {
    const isServed = existsSync(this.#socketPath);
    return !isServed && existsSync(this.runDir.path) && readChain(this.folder)?.top === PLAIN_FILE;
  }
}

function withAdvice(error: unknown, advice: string): unknown {
  if (!(error instanceof DiskDamage)) return error;
  return new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, `${error.message} ${advice}`);
}
