import { mkdir, mkdtemp, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";

/** A new folder in `parent` with these files. */
export async function folderWith(parent: string, files: Record<string, string | Buffer>) {
  const folder = await mkdtemp(join(parent, "folder-"));
  for (const [path, content] of Object.entries(files)) {
    await mkdir(dirname(join(folder, path)), { recursive: true });
    await writeFile(join(folder, path), content);
  }
  return folder;
}
