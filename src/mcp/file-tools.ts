import { isUtf8 } from "node:buffer";
import type { McpServer } from "@modelcontextprotocol/server";
import { z } from "zod";
import { Turns } from "../core/turns.js";
import type { InstanceHandle } from "../sdk/index.js";
import type { Sandboxes } from "./sandboxes.js";
import { PAGE_BYTES, readPage } from "./text.js";
import { addTool, SANDBOX } from "./tool.js";

const MAX_EDITED_BYTES = 16 << 20;
const PATH = z.string().min(1).describe("Absolute, or relative to the image's working folder.");

/** A model often sends several edits of one file at once, and each would undo the others. */
const changes = new Turns();

async function sizeOfFile(box: InstanceHandle, path: string, signal: AbortSignal): Promise<number> {
  const { exists, isDir, sizeBytes } = await box.files.stat(path, { signal });
  if (!exists)
    throw new Error(`There is no file ${path}. Use run_command with ls or find to look for it.`);
  if (isDir) throw new Error(`${path} is a folder. Use run_command with ls to list it.`);
  return Number(sizeBytes);
}

function replaced(text: string, given: string, replacement: string, all: boolean | undefined) {
  // A model writes \n, whatever the file has.
  const hasCrlf = !text.includes(given) && text.includes("\r\n");
  const [old, next] = [given, replacement].map((it) =>
    hasCrlf ? it.replace(/\r?\n/g, "\r\n") : it,
  );
  const parts = text.split(old ?? "");
  const count = parts.length - 1;
  if (count === 0)
    throw new Error(
      "old_text is not in the file. Read the file, and copy the text exactly, with its spaces.",
    );
  if (count > 1 && !all)
    throw new Error(
      `old_text is in the file ${count} times. Add the lines around it, or set replace_all.`,
    );
  return { text: parts.join(next), count };
}

export function addFileTools(server: McpServer, sandboxes: Sandboxes): void {
  addTool(
    server,
    "read_file",
    {
      description: `Reads a text file in a sandbox, up to ${PAGE_BYTES} bytes at a time.`,
      effect: "reads",
      input: {
        sandbox: SANDBOX,
        path: PATH,
        offset: z.number().int().min(0).default(0).describe("The byte to begin at."),
      },
    },
    async ({ sandbox, path, offset }, signal) => {
      const box = await sandboxes.use(sandbox);
      const size = await sizeOfFile(box, path, signal);
      const { text, isBinary, end, hasMore } = await readPage(
        box,
        path,
        offset,
        PAGE_BYTES,
        signal,
      );
      if (isBinary)
        throw new Error(
          `${path} is not text. Use run_command with file, od or base64 to look at it.`,
        );
      return hasMore
        ? `${text}\n[The file has ${size} bytes. Call read_file with offset ${end} to read on.]`
        : text || "(empty)";
    },
  );

  addTool(
    server,
    "write_file",
    {
      description: "Creates or replaces a text file in a sandbox, with any folders that it needs.",
      effect: "destroys",
      input: { sandbox: SANDBOX, path: PATH, content: z.string() },
    },
    async ({ sandbox, path, content }, signal) => {
      const box = await sandboxes.use(sandbox);
      const folder = path.replace(/[^/]*$/, "");
      return changes.take(box.id, async () => {
        if (folder) await box.files.mkdir(folder, { parents: true, signal });
        return `Wrote ${await box.files.writeFile(path, content, { signal })} bytes to ${path}.`;
      });
    },
  );

  addTool(
    server,
    "edit_file",
    {
      description:
        "Replaces a piece of text in a file in a sandbox. The old text must match exactly, and only once unless replace_all is set.",
      effect: "destroys",
      input: {
        sandbox: SANDBOX,
        path: PATH,
        old_text: z.string().min(1),
        new_text: z.string(),
        replace_all: z.boolean().optional(),
      },
    },
    async ({ sandbox, path, old_text, new_text, replace_all }, signal) => {
      const box = await sandboxes.use(sandbox);
      return changes.take(box.id, async () => {
        await sizeOfFile(box, path, signal);
        const bytes = await box.files.readFile(path, { limit: MAX_EDITED_BYTES + 1, signal });
        if (bytes.length > MAX_EDITED_BYTES || !isUtf8(bytes))
          throw new Error(
            `${path} is larger than 16 MiB, or is not UTF-8. Use run_command with sed to change it.`,
          );
        const { text, count } = replaced(bytes.toString(), old_text, new_text, replace_all);
        await box.files.writeFile(path, text, { signal });
        return `Made ${count} replacement${count > 1 ? "s" : ""} in ${path}.`;
      });
    },
  );
}
