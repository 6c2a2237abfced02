import { constants } from "node:fs";
import { type FileHandle, open } from "node:fs/promises";

const { O_RDONLY, O_DIRECTORY, O_NOFOLLOW } = constants;

/** Leads to a name in an open folder, whatever has become of that folder's own path. */
export function inFolder({ fd }: FileHandle, name: Buffer | string): Buffer {
  return Buffer.concat([Buffer.from(`/proc/self/fd/${fd}/`), Buffer.from(name)]);
}

/** Opens the folder that these names lead to. It follows no symlink, even one that is made meanwhile. */
export async function openFolderBelow(top: string | Buffer, names: (Buffer | string)[]) {
  let folder = await open(top, O_RDONLY | O_DIRECTORY);
  for (const name of names) {
    const parent = folder;
    folder = await open(inFolder(parent, name), O_RDONLY | O_DIRECTORY | O_NOFOLLOW).finally(() =>
      parent.close(),
    );
  }
  return folder;
}
