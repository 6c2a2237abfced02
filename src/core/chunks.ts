/**
 * The most bytes of a file, or of a command's output, in one message. Larger ones cost less for each
 * byte, but are more likely to fill a socket in both directions at once: see `STREAM_WINDOW_BYTES`.
 */
export const CHUNK_BYTES = 256 << 10;
