import { readFileSync, truncateSync, writeFileSync } from "node:fs";
import { StateFile, TRUE, ZERO } from "../state-file.js";

const SYN_SENT = 2;
const SYN_RECEIVED = 3;

export type Verdict = "restorable" | "mid-handshake";

/** Mends a checkpoint.img in place, or says that no repair would make it restore. */
export function repairImage(path: string): Verdict {
  const file = new StateFile(readFileSync(path), "chunked");
  if (hasHandshake(file)) return "mid-handshake";
  repairEpoll(file);
  // Emptying the file first would make ext4 wait for the disk, behind all of the pages.
  const repaired = file.toBuffer();
  writeFileSync(path, repaired, { flag: "r+" });
  truncateSync(path, repaired.length);
  return "restorable";
}

/** The restore of a loopback connection that is still being made can wait for itself for ever. */
function hasHandshake(file: StateFile): boolean {
  return file
    .structs("pkg/tcpip/transport/tcp.Endpoint")
    .some((endpoint) => [SYN_SENT, SYN_RECEIVED].includes(file.number(endpoint.field("state"))));
}

/**
 * A restore queues every epoll interest in the image that is not marked as queued already. That goes
 * wrong in two ways, and either leaves an event loop spinning or deaf.
 */
function repairEpoll(file: StateFile): void {
  const epolls = file.structs("pkg/sentry/vfs.EpollInstance");
  const live = new Set(epolls.flatMap((epoll) => file.mapValues(epoll.field("interest"))));

  // The save itself aborts outside connections, and so changes the queues while it writes them.
  // Emptying them loses nothing, since all that is live is queued again.
  for (const epoll of epolls) file.replace(epoll.field("ready"), ZERO);

  for (const interest of file.structs("pkg/sentry/vfs.epollInterest")) {
    // Stale pointers keep deleted interests in the image. Marked as queued, they stay out of it.
    file.replace(interest.field("ready"), live.has(interest.id) ? ZERO : TRUE);
  }
}
