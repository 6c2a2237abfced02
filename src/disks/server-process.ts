import { closeSync, openSync } from "node:fs";
import type { Socket } from "node:net";
import { fileURLToPath } from "node:url";
import { BaristaError, messageOf } from "../core/errors.js";
import { required } from "../core/required.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Cgroup } from "../host/cgroup.js";
import { NOTHING, PIPE } from "../host/child.js";
import { start } from "../host/programs.js";

/** By then the wake that took the last spare is usually over, and does not share the processor. */
const SPARE_DELAY_MS = 300;
const NODE_FLAGS = ["--max-semi-space-size=1", "--v8-pool-size=1"];

/**
 * In the node's own cgroup, a service manager might end a server with the node. In the sandbox's, it
 * would wait for memory that only its own writes can free.
 */
export const SERVERS_CGROUP = new Cgroup("barista", "disk-servers");

/** A disk server that has no disk yet. */
export interface ServerProcess {
  /** Our copy of its connection to the kernel. */
  fuseFd: number;
  stdin: Socket;
}

let spare: ServerProcess | undefined;

/** Starting Node.js would be a fifth of a wake, so one server is kept waiting. It ends with this process. */
export function prepareSpareServer(): void {
  setTimeout(() => {
    try {
      spare ??= startServer();
    } catch {
      // The next sandbox starts its own, and reports why that fails.
    }
  }, SPARE_DELAY_MS).unref();
}

export function takeServer(): ServerProcess {
  const taken = spare ?? startServer();
  spare = undefined;
  prepareSpareServer();
  return taken;
}

export function openFuse(): number {
  try {
    return openSync("/dev/fuse", "r+");
  } catch (error) {
    const message = `Instances' disks need FUSE (${messageOf(error)}). Run "sudo modprobe fuse", or give the node's container /dev/fuse.`;
    throw new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
  }
}

function startServer(): ServerProcess {
  const script = fileURLToPath(new URL("./disk-server.js", import.meta.url));
  const cgroupFiles = SERVERS_CGROUP.joinFiles();
  const fuseFd = openFuse();
  try {
    const { pipes, ended } = start(process.execPath, [...NODE_FLAGS, script, ...cgroupFiles], {
      cwd: "/",
      env: {},
      isSessionLeader: true,
      descriptors: { 0: PIPE, 1: NOTHING, 2: NOTHING, 3: fuseFd },
    });
    const server = { fuseFd, stdin: required(pipes[0], "the disk server's input").unref() };
    void ended.then(() => {
      if (spare !== server) return;
      spare = undefined;
      closeSync(fuseFd);
    });
    return server;
  } catch (error) {
    closeSync(fuseFd);
    throw error;
  }
}
