// What only a guest with a kernel of its own is asked.
import { access, readFileSync, statfsSync } from "node:fs";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { isFull } from "../core/full-disk.js";
import type { ReadLimitsResponseSchema } from "../gen/barista/guest/v1alpha1/guest_pb.js";

/** A sync needs a thread, and Node.js aborts if it is refused one, as at the limit of processes. */
export function prepareToSync(): void {
  process.env.UV_THREADPOOL_SIZE = "1";
  access("/", () => {});
}

export function readLimits(): MessageInitShape<typeof ReadLimitsResponseSchema> {
  const cgroup = /^0::(.*)$/m.exec(read("/proc/self/cgroup"))?.[1];
  return {
    outOfMemoryKills: counter("/proc/vmstat", "oom_kill"),
    refusedProcesses: counter(`/sys/fs/cgroup${cgroup}/pids.events`, "max"),
    diskIsFull: isFull(statfsSync("/")),
  };
}

function counter(path: string, name: string): bigint {
  return BigInt(new RegExp(`^${name} (\\d+)$`, "m").exec(read(path))?.[1] ?? 0);
}

/** A kernel that lacks the file has counted nothing. */
function read(path: string): string {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return "";
  }
}
