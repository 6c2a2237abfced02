import { spawn } from "node:child_process";
import type { Socket } from "node:net";
import type { Readable } from "node:stream";
import { setTimeout } from "node:timers/promises";
import { BaristaError, messageOf } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { findProgram, run } from "../../host/programs.js";

const QUESTION_TIMEOUT_MS = 10_000;
/** A change may copy a whole image or disk. */
const CHANGE_TIMEOUT_MS = 10 * 60_000;
const ATTEMPTS = 5;

// The engine is reached through the docker command, which knows DOCKER_HOST, contexts, TLS and ssh.

/** Asks the engine something, and returns the lines of its answer. */
export async function ask(args: string[]): Promise<string[]> {
  const answer = await run(program(), args, { timeoutMs: QUESTION_TIMEOUT_MS }).catch((error) => {
    throw unavailable(messageOf(error), error);
  });
  return answer.split("\n").filter(Boolean);
}

/** Has the engine do something. A failure is the engine's own refusal only if it still answers. */
export async function change(args: string[], signal?: AbortSignal): Promise<void> {
  try {
    await run(program(), args, { timeoutMs: CHANGE_TIMEOUT_MS, signal });
  } catch (error) {
    signal?.throwIfAborted();
    await ask(["ps", "--quiet", "--last=1"]);
    throw error;
  }
}

/**
 * Retries work that is safe to repeat. The engine goes on with a change after the node that asked
 * for it has died or given up, and until that is over it refuses others to the same object.
 */
export async function withRetries(work: () => Promise<void>, signal?: AbortSignal): Promise<void> {
  for (let attempt = 1; ; attempt++) {
    try {
      return await work();
    } catch (error) {
      if (error instanceof BaristaError || signal?.aborted || attempt === ATTEMPTS) throw error;
      await setTimeout(100 * 2 ** attempt, undefined, { signal });
    }
  }
}

/** Runs a docker command with one socket as its input and output. Closing that ends the command. */
export function openCommand(args: string[]): { socket: Socket; stderr: Readable } {
  // Node.js opens the first three descriptors in one direction only.
  const child = spawn("/bin/sh", ["-c", 'exec "$@" <&3 >&3', "sh", program(), ...args], {
    stdio: ["ignore", "ignore", "pipe", "pipe"],
  });
  const socket = child.stdio[3] as Socket;
  child.on("error", () => socket.destroy());
  socket.on("error", () => {}).once("close", () => child.kill("SIGKILL"));
  return { socket, stderr: child.stderr as Readable };
}

export function unavailable(why: string, cause?: unknown): BaristaError {
  const message = `Docker does not answer. Start it, or set DOCKER_HOST for the node. (${why})`;
  return new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message, { cause });
}

function program(): string {
  const path = findProgram("docker");
  if (path) return path;
  const message = "The docker command is not installed. Only the fake runtime needs it.";
  throw new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
}
