// Everything that works around faults of gVisor before March 2026, such as Debian's 20240729. The
// rest of the runtime reaches this folder only through `needsGuards`, `Guards` and `repairImage`.
import { setTimeout } from "node:timers/promises";
import { BaristaError, messageOf } from "../../../core/errors.js";
import { ErrorReason } from "../../../gen/barista/node/v1alpha1/node_pb.js";
import { MS } from "../../../host/mounts.js";
import type { Network } from "../../../network/network.js";
import { CURRENT_RUNSC_RELEASE } from "../binary.js";
import type { Saver } from "../saver.js";
import { readState } from "../state-reader.js";
import { Handshakes } from "./handshakes.js";

const UPGRADE = `gVisor ${CURRENT_RUNSC_RELEASE} or later has no such limit: "sudo barista setup" installs it, for instances started afterwards.`;

/**
 * How long the workload runs before each further try. A save drops the packets that are under way,
 * and TCP sends them again only after a second, so the later waits are longer than that.
 */
const RETRY_WAITS_MS = [10, 30, 100, 300, 1100, 50, 200, 1100, 50, 2200];

export function needsGuards(release: number): boolean {
  return release < CURRENT_RUNSC_RELEASE;
}

export class Guards {
  /**
   * A mount for the sandbox's mount namespace. runsc takes a file under /proc/sys/net as proof
   * of the host's own network namespace, but since Linux 6.11 every namespace has that file.
   */
  static readonly mount = {
    source: "none",
    target: "/proc/sys/net",
    type: "tmpfs",
    flags: MS.readOnly,
  };

  readonly handshakes: Handshakes;

  constructor(network: Network) {
    this.handshakes = new Handshakes(network);
  }

  /** Freezes and saves until the image is one that will restore. */
  async save(saver: Saver, address: string, signal: AbortSignal): Promise<void> {
    for (const waitMs of [...RETRY_WAITS_MS, undefined]) {
      await saver.freeze();
      await this.handshakes.refuse(address);
      const obstacle = await this.#tryToSave(saver);
      if (!obstacle) return;
      if (waitMs === undefined) {
        throw new BaristaError(ErrorReason.CAPABILITY_MISSING, `${obstacle} ${UPGRADE}`);
      }
      await saver.thaw();
      await setTimeout(waitMs, undefined, { signal });
    }
  }

  /** Returns what stood in the way, if it is something that may pass. */
  async #tryToSave(saver: Saver): Promise<string | undefined> {
    try {
      await saver.write();
    } catch (error) {
      const file = /gofer\.dentry\("\/?(.*)"\)\.beforeSave: deleted/.exec(messageOf(error))?.[1];
      if (file === undefined) throw error;
      return `A process holds "/${file}", which was deleted, and this gVisor cannot save that. End the process and try again.`;
    }
    const verdict = await readState("repairImage", saver.folder).catch((error) => {
      throw new Error(`${messageOf(error)} ${UPGRADE}`);
    });
    if (verdict === "restorable") return;
    return "A loopback connection was being made at every try, and this gVisor cannot restore that. Try again.";
  }
}
