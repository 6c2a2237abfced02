// How a disk travels. The host's kernel must never mount a file system that a stranger has written. So one
// that the host mounts goes as a tar archive, and a guest's own goes block for block.
import { stat, truncate } from "node:fs/promises";
import { join } from "node:path";
import { messageOf } from "../core/errors.js";
import { layersOf, PLAIN_FILE, readWholeChain } from "../disks/chain.js";
import { formatDisk } from "../disks/format.js";
import { OpenChain } from "../disks/merge.js";
import { withDisk, withDiskRead } from "../disks/mounted-disk.js";
import { remove, syncPath } from "../host/files.js";
import { run } from "../host/programs.js";
import { TAR_FLAGS, tarOf } from "../images/layout.js";
import type { Draft } from "./capsule-store.js";
import { damaged } from "./manifest.js";
import { withHoles, withoutHoles } from "./sparse.js";

const MIB = 1 << 20;
export const COPY_TIMEOUT_MS = 3_600_000;
/** These say which of the image's folders an overlay has replaced or moved. */
const OVERLAY_FLAGS = ["opaque", "redirect"].map(
  (name) => `--xattrs-include=trusted.overlay.${name}`,
);
/** The same files can take more room in a new file system, so one that was nearly full gets more. */
const NEARLY_FULL = 0.8;

/** The folders at the top of a new file system, with their modes. The first has its files. */
type Layout = Record<string, number>;

const filesIn = (mounted: string, layout: Layout) =>
  join(mounted, "disk", Object.keys(layout)[0] ?? "");

export async function packTar(draft: Draft, folder: string, ...flags: string[]) {
  const archive = join(draft.folder, "files.tar");
  await run("tar", tarOf(folder, archive, ...flags), {
    signal: draft.signal,
    timeoutMs: COPY_TIMEOUT_MS,
  });
  return draft.takeFile(archive);
}

export function packFiles(draft: Draft, disk: string, layout: Layout, claimedPath: string) {
  return withDiskRead(disk, { claimedPath }, (mounted) =>
    packTar(draft, filesIn(mounted, layout), "--sparse", ...OVERLAY_FLAGS),
  );
}

/** Makes a durable disk in the empty folder `disk`. */
export async function unpackFiles(
  archive: string,
  disk: string,
  { layout, sizeMib, claimedPath }: { layout: Layout; sizeMib: bigint; claimedPath: string },
  signal: AbortSignal,
): Promise<void> {
  const isTight = (await stat(archive)).size > NEARLY_FULL * Number(sizeMib) * MIB;
  await formatDisk(disk, isTight ? sizeMib + sizeMib / 8n : sizeMib, layout, signal);
  await withDisk(disk, { claimedPath }, async (mounted) => {
    const [files, options] = [filesIn(mounted, layout), { signal, timeoutMs: COPY_TIMEOUT_MS }];
    // In an empty folder, tar makes the symlinks that could lead out only after all else.
    const flags = [...TAR_FLAGS, ...OVERLAY_FLAGS, "--warning=no-timestamp"];
    await run("tar", ["-xpf", archive, ...flags, "-C", files], options).catch((error) => {
      signal.throwIfAborted();
      throw damaged(`its files cannot be unpacked (${messageOf(error).slice(0, 300)})`);
    });
    await run("sync", ["--file-system", files], options);
  });
  await syncPath(join(disk, PLAIN_FILE));
}

export async function packBlocks(draft: Draft, disk: string) {
  const [chain, merged] = [readWholeChain(disk), join(draft.folder, "merged")];
  await OpenChain.with(disk, chain, draft.signal, (layers) =>
    layers.merge([0, layersOf(chain).length], merged),
  );
  // This cuts off the layer's map.
  await truncate(merged, chain.sizeBytes);
  return draft.add(withoutHoles(merged)).finally(() => remove(merged));
}

export async function unpackBlocks(
  object: string,
  disk: string,
  sizeMib: bigint,
  signal: AbortSignal,
) {
  const path = join(disk, PLAIN_FILE);
  const size = await withHoles(object, path, Number(sizeMib) * MIB, signal);
  if (size === 0 || size % MIB !== 0) throw damaged("its disk has an impossible size");
  await syncPath(path);
}
