import type { EventEmitter } from "node:events";
import type { Socket } from "node:net";

/**
 * For `maxSessionMemory`, and in effect no limit. Node.js never deducts what a cancelled stream
 * left unsent, so any real limit would in time close a healthy connection to new calls. Flow
 * control is what bounds each stream.
 */
export const SESSION_MEMORY_MB = 1_000_000_000;

/** A peer that vanishes from the network says nothing, so TCP asks after this long a silence. */
export const KEEP_ALIVE_MS = 30_000;

/**
 * How far a stream's sender may run ahead of its reader. Node.js does not read an HTTP/2 connection
 * while a write to it waits, so two ends that both send more than their socket holds wait for ever.
 */
export const STREAM_WINDOW_BYTES = 1 << 20;
/** A few streams that nobody reads leave room for the rest. */
export const CONNECTION_WINDOW_BYTES = 16 << 20;
/**
 * What all streams together may have on their way to a guest. It is little enough for a busy socket to
 * hold, so that the node goes on reading. Bytes that have arrived count no more, even if nobody reads them.
 */
export const GUEST_CONNECTION_WINDOW_BYTES = STREAM_WINDOW_BYTES;

const PREFACE = "PRI";
const FIRST_BYTES_TIMEOUT_MS = 60_000;

/** Gives each plain connection to the server whose protocol its first bytes show. */
export function byProtocol(http1: EventEmitter, http2: EventEmitter): (socket: Socket) => void {
  return (socket) => {
    socket.setTimeout(FIRST_BYTES_TIMEOUT_MS, () => socket.destroy());
    socket.once("data", (first) => {
      socket.setTimeout(0).pause().unshift(first);
      if (PREFACE.startsWith(first.toString("latin1", 0, PREFACE.length))) {
        http2.emit("connection", socket);
      } else {
        http1.emit("connection", socket);
        socket.resume();
      }
    });
  };
}
