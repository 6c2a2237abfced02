import type { Duplex } from "node:stream";
import { openCommand } from "./docker.js";

const CONNECTED = "connected\n";
const MAX_STDERR_CHARS = 2000;

/** Runs in the container. It waits for the agent to listen, and then joins it to its own stdio. */
const SCRIPT = `
process.title = "barista-bridge";
const leave = () => process.exit();
const input = process.stdin.on("end", leave).pipe(new (require("stream").PassThrough)());
process.stdout.on("error", leave);
(function dial() {
  const agent = require("net").connect({ host: "127.0.0.1", port: process.argv[1], noDelay: true });
  const retry = () => setTimeout(dial, 10);
  agent.once("error", retry).once("connect", () => {
    agent.off("error", retry).on("error", leave).on("close", () => process.stdout.write("", leave));
    process.stderr.write(${JSON.stringify(CONNECTED)});
    input.pipe(agent).pipe(process.stdout);
  });
})();`;

/**
 * A byte stream to a port inside a container. It goes by way of `docker exec`, because an engine in
 * a VM offers no route to its containers. `node` is the command that runs Node.js there.
 */
export function openBridge(
  container: string,
  node: string[],
  port: number,
  signal: AbortSignal,
): Promise<Duplex> {
  signal.throwIfAborted();
  const command = [...node, "--eval", SCRIPT, String(port)];
  const { socket, stderr } = openCommand(["exec", "--interactive", container, ...command]);
  return new Promise<Duplex>((resolve, reject) => {
    let printed = "";
    const giveUp = () => reject(signal.reason);
    signal.addEventListener("abort", giveUp, { once: true });
    stderr.on("data", (chunk) => {
      printed = (printed + chunk).slice(-MAX_STDERR_CHARS);
      if (printed.includes(CONNECTED)) resolve(socket);
    });
    stderr.once("close", () => reject(new Error(`docker exec failed: ${printed.trim()}`)));
  }).catch((error) => {
    socket.destroy();
    throw error;
  });
}
