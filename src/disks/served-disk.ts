import { closeSync, existsSync, readdirSync, statSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { basename, join, resolve } from "node:path";
import { setTimeout } from "node:timers/promises";
import { readIfPresent, unlessMissing } from "../host/files.js";
import { isRunning, pollUntil } from "../host/processes.js";
import { readWholeChain } from "./chain.js";
import {
  type Assignment,
  PID_FILE,
  PROCESS_TITLE,
  SHORTAGE_FILE,
  type Shortage,
  SOCKET_FILE,
  WAITING_FILE,
} from "./control-files.js";
import { openFuseFile, openLoopDevice } from "./devices.js";
import { borrow } from "./folder-lock.js";
import { takeServer } from "./server-process.js";

const END_TIMEOUT_MS = 60_000;
const POLL_MS = 20;
/** Long enough for the node to notice, and to give up part of its reserve. */
const STUCK_MS = 5000;
/** Below a run folder, each of the sandbox's volumes has a folder here for its server's files. */
export const VOLUME_SERVERS = "volumes";

/**
 * An instance's disk as its sandbox has it: by way of a server, which makes a write wait while the
 * host is full. The server ends by itself once the descriptor and all its copies are closed.
 * What is asked of the server also goes for those of the sandbox's volumes.
 */
export class ServedDisk {
  constructor(
    private readonly folder: string,
    private readonly runDir: string,
  ) {}

  /** Starts the server, and gives a descriptor of the disk as a file. The run folder must be there. */
  openFile(claimedPath: string): Promise<number> {
    const { fuseFd, stdin } = takeServer();
    const assignment: Assignment = {
      folder: resolve(this.folder),
      runDir: this.runDir,
      claimedPath: resolve(claimedPath),
    };
    // The server must not read from the connection before this has mounted it.
    const opening = openFuseFile(fuseFd);
    stdin.end(JSON.stringify(assignment), () => stdin.destroy());
    return opening.catch((cause) => {
      // The server cannot say why it has ended, and a damaged disk is the likeliest reason.
      readWholeChain(this.folder);
      throw new Error(`The disk in ${this.folder} could not be served: ${cause.message}`, {
        cause,
      });
    });
  }

  /** Likewise, as a block device. */
  async openDevice(claimedPath: string): Promise<number> {
    const file = await this.openFile(claimedPath);
    const name = `barista:${basename(this.folder)}`;
    return openLoopDevice(file, name).finally(() => closeSync(file));
  }

  isWaiting(): boolean {
    return this.#files(WAITING_FILE).some((path) => existsSync(path));
  }

  /** Whether writes have waited for longer than a passing shortage would explain. */
  isStuck(): boolean {
    return this.#files(WAITING_FILE).some((path) => {
      const waiting = statSync(path, { throwIfNoEntry: false });
      return !!waiting && Date.now() - waiting.mtimeMs >= STUCK_MS;
    });
  }

  async onShortage(shortage: Shortage): Promise<void> {
    for (const [n, path] of this.#files(SHORTAGE_FILE).entries()) {
      // A volume outlives the instance, so its last writes count even when the disk's do not.
      await unlessMissing(writeFile(path, n > 0 && shortage === "fail" ? "take" : shortage));
    }
  }

  /** Throws unless the writes that wait find room soon. */
  async untilNoneWaits(): Promise<void> {
    for (let waitedMs = 0; this.isWaiting(); waitedMs += POLL_MS) {
      if (waitedMs >= STUCK_MS) throw new Error("The disk is full, and the guest's writes wait");
      await setTimeout(POLL_MS);
    }
  }

  /** Waits for work that needs the disk, but gives up on it if writes find no room. */
  async unlessStuck(work: Promise<void>): Promise<void> {
    let isOver = false;
    const watch = async () => {
      for (await setTimeout(POLL_MS); !isOver; await setTimeout(POLL_MS)) {
        await this.untilNoneWaits();
      }
    };
    await Promise.race([work, watch()]).finally(() => {
      isOver = true;
    });
  }

  /** Whether the server was killed. Then the disk takes no more writes, as after a power cut. */
  async isLost(): Promise<boolean> {
    return (await this.#states()).includes("killed");
  }

  /** If the server was killed, the guest's memory no longer matches the disk, and must not be saved. */
  async checkNotLost(): Promise<void> {
    if (await this.isLost()) throw new Error("The disk's server was killed.");
  }

  /** Makes all that has reached the server durable. Until then, a layer's map is only in its memory. */
  async sync(): Promise<void> {
    for (const path of this.#files(SOCKET_FILE)) (await borrow(path))?.destroy();
    await this.checkNotLost();
  }

  /** Once this returns, nothing writes to the disk's files. */
  untilClosed(): Promise<void> {
    const isClosed = async () => !(await this.#states()).includes("serving");
    return pollUntil("the guest's last writes to reach the disk", END_TIMEOUT_MS, isClosed);
  }

  #states() {
    return Promise.all(this.#files(PID_FILE).map(stateOf));
  }

  #files(name: string): string[] {
    const volumes = join(this.runDir, VOLUME_SERVERS);
    const others = existsSync(volumes) ? readdirSync(volumes) : [];
    return [join(this.runDir, name), ...others.map((it) => join(volumes, it, name))];
  }
}

async function stateOf(pidFile: string): Promise<"none" | "serving" | "killed"> {
  const pid = await readIfPresent(pidFile);
  if (!pid) return "none";
  const title = await readIfPresent(`/proc/${pid}/comm`);
  return title?.trim() === PROCESS_TITLE && (await isRunning(Number(pid))) ? "serving" : "killed";
}
