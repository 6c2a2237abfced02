import { createSocket } from "node:dgram";
import { once } from "node:events";
import { connect, type Socket } from "node:net";
import { setTimeout } from "node:timers/promises";
import { withDeadline } from "../core/deadline.js";
import { GUEST_CONNECTION_WINDOW_BYTES } from "../core/http2.js";
import { opened } from "../core/opened.js";
import { libc } from "../host/libc.js";
import type { Sandbox } from "./runtime.js";

const BOOT_TIMEOUT_MS = 5 * 60_000;
/** A guest whose network is not up yet leaves a connection unanswered. */
const ATTEMPT_TIMEOUT_MS = 500;
const ATTEMPT_GAP_MS = 50;
const ANSWER_TIMEOUT_MS = 2000;
/** A larger one would travel in fragments. */
const MAX_DATAGRAM_BYTES = 1400;
const [SOL_SOCKET, SO_SNDBUFFORCE] = [1, 32];

/** Connects to a guest agent at the instance's address. */
export async function connectToAgent(
  { address, bootstrap }: Sandbox,
  signal: AbortSignal,
): Promise<Socket> {
  const socket = connect({ host: address, port: bootstrap.port, noDelay: true });
  await opened(socket, "connect", signal);
  // Node.js reads nothing while its write waits, and neither does the agent. A new connection's buffer
  // is small, so both could wait for ever. This one takes all that the agent lets the node send.
  const bytes = Int32Array.of(2 * GUEST_CONNECTION_WINDOW_BYTES);
  try {
    libc().setsockopt(Reflect.get(socket, "_handle").fd, SOL_SOCKET, SO_SNDBUFFORCE, bytes, 4);
  } catch {
    // Root in a user namespace may not, and the kernel then grows the buffer as usual.
  }
  return socket;
}

/** Exchanges one datagram with a guest agent at the instance's address. */
export async function askAgent({ address, bootstrap }: Sandbox, question: Uint8Array) {
  if (question.length > MAX_DATAGRAM_BYTES) throw new Error("That is too much for a datagram.");
  const socket = createSocket("udp4");
  try {
    socket.on("error", () => {}).connect(bootstrap.port, address);
    await once(socket, "connect");
    socket.send(question);
    const [answer] = await once(socket, "message", {
      signal: AbortSignal.timeout(ANSWER_TIMEOUT_MS),
    });
    return answer as Uint8Array;
  } finally {
    socket.close();
  }
}

/**
 * Waits out a kernel's boot, which can take longer than the guest channel would. It returns false if
 * the agent never listens. `addressWhileUp` gives none once the guest has ended.
 */
export async function untilAgentListens(
  addressWhileUp: () => Promise<string | undefined>,
  port: number,
  signal: AbortSignal,
): Promise<boolean> {
  for (const began = performance.now(); performance.now() - began < BOOT_TIMEOUT_MS; ) {
    const host = await addressWhileUp();
    if (!host) break;
    const attempt = (deadline: AbortSignal) => opened(connect({ host, port }), "connect", deadline);
    const socket = await withDeadline(ATTEMPT_TIMEOUT_MS, signal, attempt).catch(() => undefined);
    if (socket?.destroy()) return true;
    await setTimeout(ATTEMPT_GAP_MS, undefined, { signal });
  }
  return false;
}
