import { setTimeout } from "node:timers/promises";
import type { Driver } from "../test/support/driver.js";
import { ask, serverProcess } from "../test/support/workload.js";

/** One sandbox that runs the test server. `start` and `resume` end with its first reply. */
export interface Subject {
  start(): Promise<string>;
  pause(): Promise<void>;
  resume(): Promise<string>;
  /** Lets the work that goes on in the background end, so that it is not charged to the next measure. */
  settle(): Promise<void>;
  close(): Promise<void>;
}

/** The secret in the server's memory, as soon as it answers. */
export async function firstReply(address: string): Promise<string> {
  for (;;) {
    try {
      return ((await ask(address, "state")) as { secret: string }).secret;
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "ECONNREFUSED") throw error;
      await setTimeout(5);
    }
  }
}

export class ThroughNode implements Subject {
  address = "";

  private constructor(
    private readonly node: Driver,
    readonly id: string,
  ) {}

  static async create(node: Driver, image: string, heapMib: number) {
    const process = { ...serverProcess({ HEAP_MIB: String(heapMib) }), readyCmd: [] };
    return new ThroughNode(
      node,
      await node.create(image, { process, resources: { memMib: BigInt(heapMib + 512) } }),
    );
  }

  async start() {
    await this.node.start(this.id);
    this.address = (await this.node.get(this.id)).network?.address ?? "";
    return firstReply(this.address);
  }

  async pause() {
    await this.node.pause(this.id, { requireMemory: true });
  }

  async resume() {
    await this.node.resume(this.id, { requireMemory: true });
    return firstReply(this.address);
  }

  settle() {
    return setTimeout(700);
  }

  async close() {
    await this.node.destroy(this.id);
  }
}
