import { once } from "node:events";
import type { Socket } from "node:net";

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
