// What the host cannot see of a guest with a kernel of its own.

import { statfsSync } from "node:fs";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { isFull } from "../../core/full-disk.js";
import type {
  Kernel,
  ReadLimitsResponseSchema,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { kernelKills, refusedForks } from "../kernel/meters.js";
import { RECENT_MS } from "./kills.js";

export function readLimits(kernel: Kernel): MessageInitShape<typeof ReadLimitsResponseSchema> {
  return {
    outOfMemory: hasRisenRecently("kills", kernelKills(kernel)),
    refusedProcesses: hasRisenRecently("forks", refusedForks()),
    diskIsFull: isFull(statfsSync("/")),
  };
}

const rises = new Map<string, { count: number; seenAt: number }>();

/** The kernel's counters never go back. */
function hasRisenRecently(name: string, count: number): boolean {
  if (count === 0) return false;
  const last = rises.get(name);
  if (last?.count === count) return performance.now() - last.seenAt < RECENT_MS;
  rises.set(name, { count, seenAt: performance.now() });
  return true;
}
