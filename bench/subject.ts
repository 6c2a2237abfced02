import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { PortAccess } from "../src/gen/barista/node/v1alpha1/node_pb.js";
import { namesIn } from "../src/host/files.js";
import { run } from "../src/host/programs.js";
import { siteAt } from "../test/gateway/web.js";
import type { TestNode } from "../test/support/node.js";
import { ask, serverProcess } from "../test/support/workload.js";

/** One sandbox that runs the test server. `start` and `resume` end with its first reply. */
export interface Subject {
  readonly address: string;
  /** The folder with its saved memory, while it is paused. */
  readonly savedIn: string;
  start(): Promise<string>;
  pause(): Promise<void>;
  resume(): Promise<string>;
  /** Lets the work that goes on in the background end, so that it is not charged to the next measure. */
  settle(): Promise<void>;
  close(keepSnapshots?: boolean): Promise<void>;
}

export const SETTLE_MS = 500;
const PORT = 8000;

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

/**
 * Touches this much memory and frees it. The host of a virtual machine takes free pages back after
 * a moment, and whichever side next needs some would pay for fetching them, at random.
 */
export async function fetchMemory(mib: number): Promise<void> {
  await run("dd", ["if=/dev/zero", "of=/dev/null", `bs=${mib}M`, "count=1"]);
}

/** Drops a folder's files from the page cache. */
export async function evict(folder: string): Promise<void> {
  for (const name of await namesIn(folder)) {
    await run("dd", [`if=${join(folder, name)}`, "iflag=nocache", "count=0"]);
  }
}

/** It is woken by a request to the gateway, which its node must have. */
export class ThroughNode implements Subject {
  address = "";
  savedIn = "";

  private constructor(
    private readonly node: TestNode,
    readonly id: string,
  ) {}

  static async create(
    node: TestNode,
    image: string,
    heapMib: number,
    env = {},
    readyCmd: string[] = [],
    startCmd = serverProcess().startCmd,
  ) {
    const process = { ...serverProcess({ HEAP_MIB: String(heapMib), ...env }), readyCmd, startCmd };
    const spec = { process, resources: { memMib: BigInt(heapMib + 512) } };
    const policy = { ports: [{ port: PORT, access: PortAccess.PUBLIC }] };
    return new ThroughNode(node, await node.create(image, spec, { policy }));
  }

  async start() {
    await this.node.start(this.id);
    this.address = (await this.node.get(this.id)).network?.address ?? "";
    return firstReply(this.address);
  }

  async pause() {
    const { snapshotId } = await this.node.pause(this.id, { requireMemory: true });
    this.savedIn = join(this.node.dataDir, "snapshots", snapshotId, "memory");
  }

  async resume(): Promise<string> {
    return (await this.get("/state")).secret;
  }

  get(path: string) {
    return siteAt(this.node.gateway, `${PORT}-${this.id}.localhost`).json(path);
  }

  async resumeByApi() {
    await this.node.resume(this.id, { requireMemory: true });
    return firstReply(this.address);
  }

  settle() {
    return setTimeout(SETTLE_MS);
  }

  async close(keepSnapshots = false) {
    await this.node.destroy(this.id, { keepSnapshots });
  }
}
