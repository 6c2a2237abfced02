// V8 counts buffers against the limit of its heap, which is a few MiB above what the heap holds. A fast
// stream passes that limit many times a second, and each time V8 collects the whole heap. So while a
// stream runs the limit is raised, and the cheap collection of young objects frees the buffers instead.

/** Twice what V8 lets young buffers take before it collects them. */
const HEADROOM_BYTES = 64 << 20;
const BULK_CHUNK_BYTES = 64 << 10;
const QUIET_MS = 2000;

let isAllowed = false;
let untilQuiet: NodeJS.Timeout | undefined;

/** For Barista's own programs. The SDK leaves the heap of the program that imports it alone. */
export function allowHeapTuning(): void {
  isAllowed = true;
}

/** Call this for each chunk that a stream carries. */
export function noteChunk({ length }: Uint8Array): void {
  if (!isAllowed || length < BULK_CHUNK_BYTES) return;
  if (untilQuiet) return void untilQuiet.refresh();
  const { getHeapStatistics, setFlagsFromString } = process.getBuiltinModule("node:v8");
  const percent = Math.ceil((100 * HEADROOM_BYTES) / getHeapStatistics().used_heap_size);
  // Buffers that another thread frees go on counting until the next collection.
  setFlagsFromString(`--heap-growing-percent=${percent} --no-concurrent-array-buffer-sweeping`);
  untilQuiet = setTimeout(() => {
    // With any but the default flags, V8 refuses the code cache of Node's own modules.
    setFlagsFromString("--heap-growing-percent=0 --concurrent-array-buffer-sweeping");
    untilQuiet = undefined;
  }, QUIET_MS).unref();
}
