import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { allEnded } from "../../core/all-ended.js";
import { readIfPresent, remove } from "../../host/files.js";
import { type Connection, forgetConnections, listConnections } from "../../network/connections.js";
import type { Network } from "../../network/network.js";
import type { Sandbox } from "../runtime.js";
import type { Paths } from "./paths.js";

/** The number is the format. A line holds the guest's port, the peer's address and the peer's port. */
const FILE = "connections-1.txt";
/** A probe or its answer can be lost, and TCP answers one probe of a connection in 500 ms. */
const PROBE_GAPS_MS = [600, 2000, 5000];
/** The exchange takes well under a millisecond on an idle host, and its end cannot be seen from here. */
const RESET_WAIT_MS = 200;
/** The host remembers a connection for 10 s after its reset. */
const LONG_SAVE_MS = 2000;
/** Bounds the work that a guest can cause. Its own connections are far fewer, and come first. */
const MAX_CONNECTIONS = 16_384;

/**
 * Sees to it that a guest learns which of its TCP connections died while it stood still: all of them
 * after a restore, and any that its peer reset during a save.
 *
 * They are listed with the saved memory. The list is also in the run folder until the probes are
 * over, because a guest that is saved again before then still has connections that the host has forgotten.
 */
export class SavedConnections {
  readonly #probing = new Map<string, AbortController>();

  constructor(
    private readonly paths: Paths,
    private readonly network: Network,
  ) {}

  /** Adds the connections that a frozen guest has to its list, and returns that. */
  async note({ instanceId, address }: Sandbox): Promise<string> {
    this.#probing.get(instanceId)?.abort();
    const pending = this.#pendingPath(instanceId);
    const all = [...(await listConnections(address)), ...parse(await readIfPresent(pending))];
    const lines = new Set(all.map((it) => `${it.guestPort} ${it.peer} ${it.peerPort}\n`));
    const text = [...lines].slice(0, MAX_CONNECTIONS).join("");
    if (text) await writeFile(pending, text);
    return text;
  }

  /** For a guest whose network still runs. A connection that its peer resets during a long save is soon forgotten. */
  async noteDuring(sandbox: Sandbox, saving: Promise<void>): Promise<void> {
    const saved = new AbortController();
    const noting = setTimeout(LONG_SAVE_MS, undefined, { signal: saved.signal }).then(
      () => this.note(sandbox),
      () => {},
    );
    await allEnded([saving.finally(() => saved.abort()), noting]);
  }

  /** Puts the list into the folder of the memory that has just been saved. */
  async save(sandbox: Sandbox, folder: string): Promise<void> {
    const text = await this.note(sandbox);
    if (text) await writeFile(join(folder, FILE), text);
  }

  /** For a frozen guest whose network still runs, and whose restore would make a clean end of each connection. */
  async resetNow(sandbox: Sandbox, signal: AbortSignal): Promise<void> {
    const connections = await listConnections(sandbox.address);
    if (connections.length === 0) return;
    await forgetConnections(sandbox.address);
    await this.network.probe(sandbox, connections, signal);
    await setTimeout(RESET_WAIT_MS, undefined, { signal });
  }

  /** Has the connections reset that came with the memory in the folder, which now runs. */
  async afterRestore(sandbox: Sandbox, folder: string): Promise<void> {
    const text = await readIfPresent(join(folder, FILE));
    if (!text) return;
    await writeFile(this.#pendingPath(sandbox.instanceId), text);
    this.#startProbing(sandbox, text);
  }

  /** Has those of the listed connections reset that have died. The guest's network must be running. */
  async afterThaw(sandbox: Sandbox): Promise<void> {
    const text = await readIfPresent(this.#pendingPath(sandbox.instanceId));
    if (text) this.#startProbing(sandbox, text);
  }

  #startProbing(sandbox: Sandbox, text: string): void {
    const { instanceId } = sandbox;
    const probing = new AbortController();
    this.#probing.get(instanceId)?.abort();
    this.#probing.set(instanceId, probing);
    void this.#probe(sandbox, parse(text), probing.signal).finally(() => {
      if (this.#probing.get(instanceId) === probing) this.#probing.delete(instanceId);
    });
  }

  async #probe(sandbox: Sandbox, connections: Connection[], signal: AbortSignal): Promise<void> {
    try {
      for (const gapMs of PROBE_GAPS_MS) {
        // A link whose queue is full gets the next round, and one that is gone needs none.
        await this.network.probe(sandbox, connections, signal).catch(() => {});
        await setTimeout(gapMs, undefined, { signal, ref: false });
      }
      await remove(this.#pendingPath(sandbox.instanceId));
    } catch {
      // The list stays for the next save.
    }
  }

  #pendingPath(instanceId: string): string {
    return this.paths.runDir(instanceId).file(FILE);
  }
}

function parse(text = ""): Connection[] {
  const lines = text.split("\n", MAX_CONNECTIONS).join("\n");
  return [...lines.matchAll(/^(\d+) ([\d.]+) (\d+)$/gm)].map(
    ([, guestPort, peer = "", peerPort]) => ({
      guestPort: Number(guestPort),
      peer,
      peerPort: Number(peerPort),
    }),
  );
}
