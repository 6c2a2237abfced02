/**
 * For `maxSessionMemory`, and in effect no limit. Node.js never deducts what a cancelled stream
 * left unsent, so any real limit would in time close a healthy connection to new calls. Flow
 * control is what bounds each stream.
 */
export const SESSION_MEMORY_MB = 1_000_000_000;

/** A peer that vanishes from the network says nothing, so TCP asks after this long a silence. */
export const KEEP_ALIVE_MS = 30_000;

/** How far a stream's sender may run ahead of its reader. */
export const STREAM_WINDOW_BYTES = 1 << 20;
/** A few streams that nobody reads leave room for the rest. */
export const CONNECTION_WINDOW_BYTES = 16 << 20;
