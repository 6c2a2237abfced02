import { chmodSync, mkdirSync, rmSync } from "node:fs";
import { dirname } from "node:path";
import { WORKLOAD_SOCKET } from "../../core/guest-layout.js";
import { attempt } from "../errors.js";
import { libc, O_CLOEXEC } from "../kernel/libc.js";

const AF_UNIX = 1;
const SOCK_STREAM = 1;
const BACKLOG = 511;

/**
 * Makes the socket, which must be there for the workload's first instruction, and gives its
 * descriptor. Callers wait in its backlog, so `node:net` need not be loaded before the workload starts.
 */
export function openWorkloadSocket(): number | undefined {
  return attempt(`create ${WORKLOAD_SOCKET}`, () => {
    mkdirSync(dirname(WORKLOAD_SOCKET), { recursive: true });
    rmSync(WORKLOAD_SOCKET, { force: true });
    const address = Buffer.from(`\0\0${WORKLOAD_SOCKET}\0`);
    address.writeUInt16LE(AF_UNIX);
    const fd = libc.socket(AF_UNIX, SOCK_STREAM | O_CLOEXEC, 0);
    libc.bind(fd, address, address.length);
    chmodSync(WORKLOAD_SOCKET, 0o777);
    libc.listen(fd, BACKLOG);
    return fd;
  });
}
