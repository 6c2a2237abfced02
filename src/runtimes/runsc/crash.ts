import { createReadStream } from "node:fs";
import { text } from "node:stream/consumers";
import { messageOf } from "../../core/errors.js";
import { unlessMissing } from "../../host/files.js";
import type { RunDir } from "../local/run-dir.js";

/** Where gVisor's kernel says why it has crashed. */
export const PANIC_LOG = "panic.log";
/** The cause and the thread that met it come first, and then every other thread. */
const HEAD_BYTES = 3000;

/** Throws the error again, with the kernel's last words if it has crashed. */
export async function explainCrash(dir: RunDir, error: unknown): Promise<never> {
  const head = await unlessMissing(
    text(createReadStream(dir.file(PANIC_LOG), { end: HEAD_BYTES })),
  );
  // A guest may have had a hand in the text, which goes to a terminal.
  const words = head?.replace(/[^\n -~]/g, " ").trim();
  if (!words) throw error;
  throw new Error(`${messageOf(error)} gVisor has crashed: ${words}`, { cause: error });
}
