import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import Hypeman from "@onkernel/hypeman";
import { BOOTSTRAP_FILE } from "../../src/core/guest-layout.js";
import { BootstrapSchema, Kernel } from "../../src/gen/barista/guest/v1alpha1/guest_pb.js";
import { unlessMissing } from "../../src/host/files.js";
import { type StandInOptions, startStandIn } from "../hypeman/stand-in/index.js";

/** The stand-in, for a node to run on. */
export async function startDaemon(options: StandInOptions = {}) {
  const standIn = await startStandIn({ ...options, onVolume: leaveClockToHost });
  // The agent never heeds a stop's signal, so waiting for it shows nothing.
  standIn.stopGraceMs = 0;
  return Object.assign(standIn, daemonAt(standIn.url, standIn.apiKey));
}

/** The settings with which a node uses a server, and a view of that server through its own SDK. */
export function daemonAt(baseURL: string, apiKey: string) {
  const sdk = new Hypeman({ baseURL, apiKey, maxRetries: 0 });
  return {
    sdk,
    env: { HYPEMAN_BASE_URL: baseURL, HYPEMAN_API_KEY: apiKey },
    /** Its VMs, volumes and snapshots that have this tag. */
    async tagged(tag: string, value: string) {
      const only = <T extends { tags?: Record<string, string> }>(all: T[]) =>
        all.filter(({ tags }) => tags?.[tag] === value);
      return {
        vms: only(await sdk.instances.list()),
        volumes: only(await sdk.volumes.list()),
        snapshots: only(await sdk.snapshots.list()),
      };
    },
  };
}

export type Daemon = ReturnType<typeof daemonAt>;

/** The stand-in's guests are gVisor's, which refuses the reseed and the step that a VM would take. */
async function leaveClockToHost(volume: string) {
  const path = join(volume, BOOTSTRAP_FILE);
  const bytes = await unlessMissing(readFile(path));
  if (!bytes) return;
  // On any release, this has the agent mount /tmp itself. A current gVisor would need the runsc runtime's mounts.
  const kernel = Kernel.OLD_GVISOR;
  const bootstrap = { ...fromBinary(BootstrapSchema, bytes), hostEntropyAndClock: true, kernel };
  await writeFile(path, toBinary(BootstrapSchema, bootstrap));
}
