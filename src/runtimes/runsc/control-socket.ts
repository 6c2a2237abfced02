// gVisor's kernel takes calls on a unix socket, which is how runsc's own commands reach it. A call takes
// under a millisecond, and a command 8 to 20. The protocol is internal to gVisor, so a caller proves
// its calls for each bundle, and keeps the command as the other way.
import { Socket } from "node:net";
import { addAbortSignal } from "node:stream";
import { z } from "zod";
import { connectAndSend } from "../../host/descriptors.js";
import type { RunDir } from "../local/run-dir.js";
import { CONTAINER_ID } from "./config.js";

/** A guest that has taken its kernel over must not be able to fill the node's memory. */
const MAX_REPLY_BYTES = 64 << 20;
const CLOSING_BRACE = "}".charCodeAt(0);

const replySchema = z.object({ success: z.boolean(), err: z.string(), result: z.unknown() });

/** The kernel has answered with an error. After any other failure, the call may or may not have been made. */
export class CallRefused extends Error {}

/**
 * Calls a method of the sandbox's kernel, such as `containerManager.Pause`, and returns its result. The
 * kernel gets copies of the descriptors.
 */
export async function callSandbox(
  dir: RunDir,
  method: string,
  arg: unknown,
  signal: AbortSignal,
  descriptors: number[] = [],
): Promise<unknown> {
  signal.throwIfAborted();
  const path = dir.file(`state/runsc-${CONTAINER_ID}.sock`);
  const fd = connectAndSend(path, Buffer.from(JSON.stringify({ method, arg })), descriptors);
  const socket = addAbortSignal(signal, new Socket({ fd }));
  try {
    const { success, err, result } = replySchema.parse(await readObject(socket));
    if (!success) throw new CallRefused(`gVisor refused ${method}: ${err.slice(0, 2000)}`);
    return result;
  } finally {
    socket.destroy();
  }
}

/**
 * Whether the kernel has the method, and reads the part of its argument that `misfit` gives the wrong
 * type. It says so by refusing that, before it would call the method.
 */
export function reads(
  dir: RunDir,
  method: string,
  misfit: unknown,
  signal: AbortSignal,
): Promise<boolean> {
  return callSandbox(dir, method, misfit, signal).then(
    () => false,
    (error) =>
      error instanceof CallRefused ? /cannot unmarshal/.test(error.message) : Promise.reject(error),
  );
}

/** Nothing frames a reply, so it is whole once it parses. */
async function readObject(chunks: AsyncIterable<Buffer>): Promise<unknown> {
  const received: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of chunks) {
    received.push(chunk);
    bytes += chunk.length;
    if (bytes > MAX_REPLY_BYTES) throw new Error("gVisor's reply does not end.");
    if (chunk.at(-1) !== CLOSING_BRACE) continue;
    try {
      return JSON.parse(Buffer.concat(received).toString());
    } catch {
      // The brace was not the last one.
    }
  }
  throw new Error("The sandbox has ended.");
}
