import { mkdirSync, rmSync } from "node:fs";
import { createServer, type Socket } from "node:net";
import { dirname } from "node:path";
import { messageOf } from "../../core/errors.js";
import { WORKLOAD_SOCKET } from "../../core/guest-layout.js";

/**
 * Listens at once, so that the socket is there for the workload's first instruction. Most workloads
 * never call, so what serves them is loaded only when one does.
 */
export function listenForWorkload(load: () => Promise<(socket: Socket) => void>): void {
  const report = (error: unknown) =>
    console.error(`Cannot serve ${WORKLOAD_SOCKET}: ${messageOf(error)}`);
  let loaded: ReturnType<typeof load> | undefined;
  const server = createServer((socket) => {
    socket.on("error", () => {});
    loaded ??= load();
    loaded.then((accept) => accept(socket), report);
  });
  try {
    mkdirSync(dirname(WORKLOAD_SOCKET), { recursive: true });
    rmSync(WORKLOAD_SOCKET, { force: true });
    server.on("error", report).listen({ path: WORKLOAD_SOCKET, writableAll: true });
  } catch (error) {
    report(error);
  }
}
