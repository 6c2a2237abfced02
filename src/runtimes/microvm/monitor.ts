import { connect, type Socket } from "node:net";
import { addAbortSignal } from "node:stream";
import { z } from "zod";
import { withDeadline } from "../../core/deadline.js";

const TIMEOUT_MS = 10 * 60_000;
/** A guest that has taken QEMU over must not be able to fill the node's memory. */
const MAX_BYTES = 1 << 20;

const messageSchema = z.object({
  QMP: z.object({ version: z.object({ qemu: z.object({ major: z.number() }) }) }).optional(),
  return: z.unknown().optional(),
  error: z.object({ desc: z.string() }).optional(),
  event: z.string().optional(),
  data: z.object({ status: z.unknown().optional() }).optional(),
});
type Message = z.infer<typeof messageSchema>;
export type Work<T> = (monitor: Monitor) => Promise<T>;

/** A conversation with QEMU in its machine protocol, QMP. It takes one command at a time. */
export class Monitor {
  /** From QEMU's greeting. It is the bundle's QEMU, which need not be the host's. */
  majorVersion = 0;
  #migration: unknown;
  readonly #socket: Socket;
  readonly #messages: AsyncIterator<Message>;
  #greeted?: Promise<unknown>;

  /** QEMU serves one client at a time, so the next can connect only after `close`. */
  constructor(path: string) {
    // A failure reaches the reader of the next reply.
    this.#socket = connect(path).on("error", () => {});
    this.#messages = parse(this.#socket.setEncoding("utf8"));
  }

  /** Runs work on a connection of its own. */
  static with<T>(path: string, signal: AbortSignal | undefined, work: Work<T>): Promise<T> {
    const monitor = new Monitor(path);
    return monitor.use(signal, work).finally(() => monitor.close());
  }

  /** Runs work, and closes the connection if that is cancelled or takes too long. */
  use<T>(signal: AbortSignal | undefined, work: Work<T>): Promise<T> {
    return withDeadline(TIMEOUT_MS, signal ?? new AbortController().signal, async (deadline) => {
      addAbortSignal(deadline, this.#socket);
      this.#greeted ??= this.execute("qmp_capabilities");
      await this.#greeted;
      return work(this);
    });
  }

  close(): void {
    this.#socket.destroy();
  }

  async execute(command: string, args: object = {}): Promise<unknown> {
    this.#socket.write(`${JSON.stringify({ execute: command, arguments: args })}\n`);
    for (;;) {
      const message = await this.#next();
      if (message.error) throw new Error(`QEMU refused ${command}: ${message.error.desc}`);
      if (message.return !== undefined) return message.return;
    }
  }

  /** Sends or takes a machine's state, with these capabilities, and waits until that is done. */
  async migrate(command: "migrate" | "migrate-incoming", uri: string, ...more: string[]) {
    const capabilities = ["events", ...more].map((capability) => ({ capability, state: true }));
    await this.execute("migrate-set-capabilities", { capabilities });
    this.#migration = undefined;
    await this.execute(command, { uri });
    while (this.#migration !== "completed") {
      if (this.#migration === "failed") {
        throw new Error(
          `QEMU's ${command} failed: ${JSON.stringify(await this.execute("query-migrate"))}`,
        );
      }
      await this.#next();
    }
  }

  async #next(): Promise<Message> {
    const next = await this.#messages.next();
    if (next.done) throw new Error("QEMU has ended.");
    if (next.value.QMP) this.majorVersion = next.value.QMP.version.qemu.major;
    if (next.value.event === "MIGRATION") this.#migration = next.value.data?.status;
    return next.value;
  }
}

async function* parse(chunks: AsyncIterable<string>): AsyncGenerator<Message> {
  let rest = "";
  for await (const chunk of chunks) {
    const lines = (rest + chunk).split("\n");
    rest = lines.pop() ?? "";
    if (rest.length > MAX_BYTES) throw new Error("QEMU's reply does not end.");
    for (const line of lines) yield messageSchema.parse(JSON.parse(line));
  }
}
