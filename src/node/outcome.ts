import { timestampMs } from "@bufbuild/protobuf/wkt";
import type { Operation } from "../gen/barista/node/v1alpha1/node_pb.js";

/** How an operation ended, in the words that the log and the metrics share. */
export function outcomeOf({ error, degraded, createdAt, finishedAt }: Operation) {
  const result = error ? "failed" : degraded ? "degraded" : "done";
  const elapsedMs = createdAt && finishedAt ? timestampMs(finishedAt) - timestampMs(createdAt) : 0;
  // The host's clock may have been set back meanwhile.
  return { result, durationMs: Math.max(0, elapsedMs) };
}
