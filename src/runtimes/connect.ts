import { once } from "node:events";
import { connect, type Socket } from "node:net";
import type { Sandbox } from "./runtime.js";

/** Connects to a guest agent at the instance's address. */
export function connectToAgent(
  { address, bootstrap }: Sandbox,
  signal: AbortSignal,
): Promise<Socket> {
  return opened(connect({ host: address, port: bootstrap.port, noDelay: true }), "connect", signal);
}

/** Waits for the event that says that a socket is open, and leaves none behind if it never is. */
export async function opened<T extends Socket>(
  socket: T,
  event: string,
  signal: AbortSignal,
): Promise<T> {
  await once(socket, event, { signal }).catch((error) => {
    socket.destroy();
    throw error;
  });
  return socket;
}
