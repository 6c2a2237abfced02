import { createSocket } from "node:dgram";
import { once } from "node:events";
import { connect, type Socket } from "node:net";
import { setTimeout } from "node:timers/promises";
import { withDeadline } from "../core/deadline.js";
import { opened } from "../core/opened.js";
import type { Sandbox } from "./runtime.js";

const BOOT_TIMEOUT_MS = 5 * 60_000;
/** A guest whose network is not up yet leaves a connection unanswered. */
const ATTEMPT_TIMEOUT_MS = 500;
const ATTEMPT_GAP_MS = 50;
const ANSWER_TIMEOUT_MS = 2000;
/** A larger one would travel in fragments. */
const MAX_DATAGRAM_BYTES = 1400;

/** Connects to a guest agent at the instance's address. */
export function connectToAgent(
  { address, bootstrap }: Sandbox,
  signal: AbortSignal,
): Promise<Socket> {
  return opened(connect({ host: address, port: bootstrap.port, noDelay: true }), "connect", signal);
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
