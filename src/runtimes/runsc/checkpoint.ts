// Writes a frozen sandbox's memory image. The control socket spares that the start of runsc, but its call
// is internal to gVisor. So a bundle's first save is by the command, and shows whether the call would do the same.
import { type FileHandle, open } from "node:fs/promises";
import { join } from "node:path";
import { withDeadline } from "../../core/deadline.js";
import { namesIn } from "../../host/files.js";
import type { RunDir } from "../local/run-dir.js";
import { COMMAND_TIMEOUT_MS, runsc } from "./command.js";
import { CallRefused, callSandbox, reads } from "./control-socket.js";

export const STATE_FILE = "checkpoint.img";
export const PAGES_FILE = "pages.img";
/** In the order in which the call takes them. */
const FILES = [STATE_FILE, "pages_meta.img", PAGES_FILE];

// Without -leave-running, a save that fails takes the sandbox with it. Even a current gVisor then also
// aborts connections while it writes the epoll queues, which can leave the workload deaf.
const FLAGS = ["-leave-running", "-compression=none", "-exclude-committed-zero-pages"];
const METHOD = "containerManager.Checkpoint";
/** What runsc makes of those flags. */
const OPTIONS = {
  Resume: true,
  metadata: { compression: "none" },
  have_pages_file: true,
  app_mf_exclude_committed_zero_pages: true,
};
/** The state begins with its metadata, as JSON with sorted keys. */
const HEADER_BYTES = 4096;

/** Whether the socket is proven, by bundle. */
const proven = new Map<string, boolean>();

/**
 * Waits until a restore has loaded all of its pages. A save waits for those itself, but not until the loader
 * has let go of them, and gVisor panics if a page is freed under its scan.
 */
export async function untilLoaded(dir: RunDir, signal: AbortSignal): Promise<void> {
  await withDeadline(COMMAND_TIMEOUT_MS, signal, (deadline) =>
    callSandbox(dir, "containerManager.WaitRestore", {}, deadline),
  ).catch((error) => {
    // A sandbox that was booted refuses the call.
    if (!(error instanceof CallRefused)) throw error;
  });
}

/** The folder must be empty. The sandbox stays as it was. */
export function checkpoint(dir: RunDir, bundleRef: string, folder: string, signal: AbortSignal) {
  return withDeadline(COMMAND_TIMEOUT_MS, signal, async (deadline) => {
    if (proven.get(bundleRef)) return callWithFiles(dir, folder, deadline);
    await runsc(dir, ["checkpoint", ...FLAGS, "-image-path", folder], deadline);
    if (proven.has(bundleRef)) return;
    proven.set(bundleRef, await wouldDoTheSame(dir, folder, deadline).catch(() => false));
  });
}

async function callWithFiles(dir: RunDir, folder: string, signal: AbortSignal): Promise<void> {
  const files: FileHandle[] = [];
  try {
    for (const name of FILES) files.push(await open(join(folder, name), "wx+", 0o644));
    const descriptors = files.map(({ fd }) => fd);
    await callSandbox(dir, METHOD, OPTIONS, signal, descriptors);
  } finally {
    await Promise.all(files.map((file) => file.close()));
  }
}

/** The kernel must know each option, and the command must have written these files with this metadata. */
async function wouldDoTheSame(dir: RunDir, folder: string, signal: AbortSignal): Promise<boolean> {
  if (String((await namesIn(folder)).sort()) !== String(FILES.toSorted())) return false;
  for (const option of Object.keys(OPTIONS)) {
    if (!(await reads(dir, METHOD, { [option]: "no such value" }, signal))) return false;
  }
  const state = await open(join(folder, STATE_FILE));
  const { buffer } = await state.read(Buffer.alloc(HEADER_BYTES)).finally(() => state.close());
  return buffer.includes(JSON.stringify(OPTIONS.metadata).slice(1, -1));
}
