// A disk's server outlives the node that started it, so the two talk through files in the sandbox's
// run folder. A later node must still understand a server that writes these, so new meanings need new names.

/** The server's process id, for as long as it may write to the disk. */
export const PID_FILE = "disk-server-1.pid";
/** It is there while a write waits for room, and was made when the wait began. */
export const WAITING_FILE = "disk-server-1.waiting";
/** Holds a `Shortage`. The node writes it, and without it writes wait. */
export const SHORTAGE_FILE = "disk-server-1.shortage";
/**
 * A connection to it borrows the disk. The server syncs it, unlocks its folder and replies `LENT`, or
 * replies with what went wrong. When the connection closes, it locks the folder and opens the disk anew.
 */
export const SOCKET_FILE = "disk-1.sock";
export const LENT = "+";
export const FLOCK = { exclusive: 2, withoutWaiting: 4, unlock: 8 };

export const PROCESS_TITLE = "barista-disk";

/**
 * What becomes of a write when the host is short of room. It may `wait`, `take` the room that guests
 * otherwise leave free, or `fail` with ENOSPC.
 */
export type Shortage = "wait" | "take" | "fail";

/** What a server is told on its stdin, once. */
export interface Assignment {
  /** The instance's folder, which holds the disk. */
  folder: string;
  runDir: string;
  /** The file that says how much free space the node has claimed. */
  claimedPath: string;
}
