// Makes and enlarges the ext4 file systems that disks and volumes hold.
import { chmod, chown, mkdir, open, truncate } from "node:fs/promises";
import { dirname, join } from "node:path";
import { NOTHING } from "../host/child.js";
import { remove, renameDurably, syncPath } from "../host/files.js";
import { run, SEARCH_PATH, start } from "../host/programs.js";
import type { Room } from "../host/room.js";
import { layersOf, PLAIN_FILE, readWholeChain } from "./chain.js";
import { replaceAll } from "./chain-changes.js";
import { withLock } from "./folder-lock.js";
import { OpenChain } from "./merge.js";

const NOBODY = 65_534;
/** A guest with a kernel of its own has written every byte of the file system, so root does not read it. */
const AS_NOBODY = ["--net", `--setuid=${NOBODY}`, `--setgid=${NOBODY}`];
/** e2fsck ends with 1 if it has replayed the journal. */
const RESIZE = "e2fsck -fp /dev/fd/3; [ $? -le 1 ] && resize2fs /dev/fd/3";
/** About what the new block groups take, for each byte that they add. */
const METADATA_SHARE = 1 / 4096;

/** Gives the folder an empty disk. `contents` are the folders at its top, with their modes. */
export async function formatDisk(
  folder: string,
  sizeMib: bigint,
  contents: Record<string, number>,
  signal: AbortSignal,
): Promise<void> {
  const skeleton = join(folder, "skeleton");
  const draft = join(folder, `${PLAIN_FILE}.draft`);
  await remove(draft);
  for (const [name, mode] of Object.entries(contents)) {
    await mkdir(join(skeleton, name), { recursive: true });
    await chmod(join(skeleton, name), mode);
  }

  // A sparse file reads as zeros, so the journal need not be cleared.
  const options = ["-q", "-m", "0", "-b", "4096", "-E", "lazy_journal_init=1", "-d", skeleton];
  await run("mkfs.ext4", [...options, draft, `${sizeMib}m`], { signal });
  await Promise.all([syncPath(draft), syncPath(dirname(folder)), remove(skeleton)]);
  await renameDurably(draft, join(folder, PLAIN_FILE));
}

/** Replaces a disk that nothing has open by a larger copy. All of a chain's layers have one size. */
export function enlargeDisk(folder: string, sizeBytes: number, room: Room, signal: AbortSignal) {
  const draft = join(folder, "larger.draft");
  return withLock(folder, undefined, async () => {
    const chain = readWholeChain(folder);
    const all: [number, number] = [0, layersOf(chain).length];
    await remove(draft);
    await OpenChain.with(folder, chain, signal, (layers) =>
      room.claim(
        "the larger disk",
        async () => (await layers.mergedBytes(all)) + Math.ceil(sizeBytes * METADATA_SHARE),
        async () => {
          await layers.merge(all, draft);
          // This cuts off the layer's map.
          await truncate(draft, chain.sizeBytes);
          await truncate(draft, sizeBytes);
          await resizeFileSystem(draft, signal);
          await replaceAll(folder, draft, sizeBytes);
        },
      ),
    ).finally(() => remove(draft));
  });
}

async function resizeFileSystem(path: string, signal: AbortSignal): Promise<void> {
  await chown(path, NOBODY, NOBODY);
  const file = await open(path, "r+");
  try {
    const { ended, kill } = start("unshare", [...AS_NOBODY, "sh", "-c", RESIZE], {
      descriptors: [NOTHING, NOTHING, NOTHING, file.fd],
      env: { PATH: SEARCH_PATH, RESIZE2FS_FORCE_LAZY_ITABLE_INIT: "1" },
      isSessionLeader: false,
      cwd: "/",
    });
    signal.addEventListener("abort", kill);
    const end = await ended.finally(() => signal.removeEventListener("abort", kill));
    signal.throwIfAborted();
    if (end !== 0)
      throw new Error(`e2fsck or resize2fs ended with ${end}, so the disk keeps its size.`);
    await file.chown(0, 0);
    await file.sync();
  } finally {
    await file.close();
  }
}
