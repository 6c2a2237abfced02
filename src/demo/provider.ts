import { once } from "node:events";
import { type AddressInfo, createServer, type Socket } from "node:net";
import { createInterface } from "node:readline";
import type { Turn } from "./agent/provider-link.js";

export const QUESTION = "What is the door code?";

export function telling(doorCode: string): string {
  return `The door code is ${doorCode}.`;
}

/** A stand-in for a model provider. */
export interface Provider {
  port: number;
  /** Every connection so far, oldest first. */
  connections: Socket[];
  close(): void;
}

/** Like a real model it remembers nothing, and can answer only from the conversation it is sent. */
export async function startProvider(host = "127.0.0.1"): Promise<Provider> {
  const connections: Socket[] = [];
  const server = createServer((socket) => {
    connections.push(socket);
    createInterface({ input: socket })
      .on("line", (line) => socket.write(`${JSON.stringify(reply(JSON.parse(line)))}\n`))
      // A pause may reset the connection.
      .on("error", () => {});
    socket.on("error", () => {});
  });
  await once(server.listen(0, host), "listening");
  return {
    port: (server.address() as AddressInfo).port,
    connections,
    close() {
      server.close();
      for (const socket of connections) socket.destroy();
    },
  };
}

function reply(conversation: Turn[]): string {
  if (conversation.at(-1)?.text !== QUESTION) return "I will remember that.";
  const told = conversation.flatMap(
    ({ text }) => /^The door code is (.+)\.$/.exec(text)?.[1] ?? [],
  );
  return told.length > 0 ? `You told me that it is ${told.at(-1)}.` : "You have not told me.";
}
