// An SSH server for one client and one instance. It runs beside the client, and turns each channel into
// a call to the node, so a session outlasts a pause as any command does.
import { generateKeyPairSync } from "node:crypto";
import type { Socket } from "node:net";
import type { Duplex } from "node:stream";
import ssh2 from "ssh2";
import { isLoopback } from "../core/address.js";
import { messageOf } from "../core/errors.js";
import { DEFAULT_USER } from "../core/ssh-names.js";
import type { InstanceHandle } from "../sdk/index.js";
import { serveSession } from "./session.js";

/** It resolves once the client has left, and its commands have been hung up on. */
export async function serveSsh(instance: InstanceHandle, stream: Duplex): Promise<void> {
  const { privateKey } = generateKeyPairSync("ec", { namedCurve: "P-256" });
  const hostKeys = [privateKey.export({ type: "sec1", format: "pem" })];
  const running = new Set<Promise<unknown>>();
  const left = new AbortController();

  const server = new ssh2.Server({ hostKeys }, (client) => {
    let user: string | undefined;
    client.on("error", () => left.abort());
    // The node has checked the caller's key already.
    client.on("authentication", (attempt) => {
      user = attempt.username === DEFAULT_USER ? undefined : attempt.username;
      attempt.accept();
    });
    client.on("session", (accept) => {
      const ended = serveSession(accept(), { instance, user, clientLeft: left.signal });
      running.add(ended);
      void ended.then(() => running.delete(ended));
    });
    client.on("tcpip", (accept, reject, { destIP, destPort }) => {
      if (destIP !== "localhost" && !isLoopback(destIP)) return reject();
      instance.dial(destPort, left).then(
        (socket) => join(accept(), socket),
        (error) => {
          console.error(messageOf(error));
          reject();
        },
      );
    });
  });
  server.injectSocket(stream as Socket);
  await new Promise((resolve) => {
    for (const event of ["end", "close", "error"]) stream.on(event, resolve);
    left.signal.addEventListener("abort", resolve);
  });
  left.abort();
  await Promise.all(running);
}

function join(channel: ssh2.ServerChannel | undefined, socket: Duplex): void {
  if (!channel) return void socket.destroy();
  socket.on("error", () => channel.close());
  socket.once("close", () => channel.end());
  channel.once("close", () => socket.destroy());
  channel.pipe(socket).pipe(channel, { end: false });
  socket.once("end", () => channel.write("", () => channel.eof()));
}
