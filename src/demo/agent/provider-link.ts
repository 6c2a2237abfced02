import { once } from "node:events";
import { connect, type Socket } from "node:net";
import { createInterface } from "node:readline";

export interface Turn {
  role: "user" | "agent";
  text: string;
}

/**
 * One long-lived connection to the model provider: a conversation goes out as a line of JSON, and
 * the reply comes back as another. It never redials by itself, so it shows whether a hook ran.
 */
export class ProviderLink {
  #socket?: Socket;
  #replies?: AsyncIterator<string>;

  constructor(
    private readonly host: string,
    private readonly port: number,
  ) {}

  async dial(): Promise<void> {
    this.#socket?.destroy();
    const socket = connect(this.port, this.host);
    this.#socket = socket;
    await once(socket, "connect");
    // A pause cuts the connection. That is reported at the next turn, if nobody dials before it.
    const lines = createInterface({ input: socket }).on("error", () => {});
    this.#replies = lines[Symbol.asyncIterator]();
  }

  async complete(conversation: Turn[]): Promise<string> {
    if (this.#socket?.writable) {
      this.#socket.write(`${JSON.stringify(conversation)}\n`);
      const reply = await this.#replies?.next().catch(() => undefined);
      if (reply?.value) return JSON.parse(reply.value);
    }
    throw new Error("The connection to the model provider is closed.");
  }
}
