import type { Socket } from "node:net";

/** Carries bytes both ways, and each end's half-close to the other. It resolves when both have closed. */
export async function splice(one: Socket, other: Socket): Promise<void> {
  await Promise.all([carry(one, other), carry(other, one)]);
}

function carry(from: Socket, to: Socket): Promise<void> {
  return new Promise((resolve) => {
    const onClose = () => {
      if (!from.readableEnded || !from.writableFinished) breakOff(to);
      resolve();
    };
    if (from.destroyed) return onClose();
    from
      .on("error", () => {})
      .once("close", onClose)
      .pipe(to);
  });
}

/** Ends a connection in such a way that a download that was cut never looks complete. */
export function breakOff(socket: Socket): void {
  // Node.js never closes a socket that is reset while its half-close is under way.
  const isClosing = socket.writableEnded && !socket.writableFinished && socket.writableLength === 0;
  if (socket.destroyed || isClosing) return void socket.destroy();
  try {
    socket.resetAndDestroy();
  } catch {
    // TLS has no reset, and its peer misses the closing alert instead.
    socket.destroy();
  }
}
