import { constants } from "node:os";
import type { MessageInitShape } from "@bufbuild/protobuf";
import type {
  ExitStatus,
  WatchWorkloadRequest,
  WatchWorkloadResponseSchema,
} from "../gen/barista/guest/v1alpha1/guest_pb.js";
import type { HostedProcess } from "./hosted-process.js";
import { afterRunningFor } from "./ticks.js";

export async function* watchWorkload(
  { child, output }: HostedProcess,
  request: WatchWorkloadRequest,
  streamBroken: AbortSignal,
): AsyncGenerator<MessageInitShape<typeof WatchWorkloadResponseSchema>> {
  // A reader beyond the end gets no output and holds none back, and still learns of the end.
  const from = request.exitOnly ? Number.POSITIVE_INFINITY : Number(request.offset);
  for await (const { offset, data } of output.read(from, streamBroken)) {
    yield { offset: BigInt(offset), output: data };
  }
  streamBroken.throwIfAborted();
  yield { offset: BigInt(output.endOffset), exit: await child.ended };
}

/** Gives `undefined` if the workload outlasts the grace period. */
export function stopWorkload(
  { child }: HostedProcess,
  graceMs: number,
): Promise<ExitStatus | undefined> {
  child.signal(constants.signals.SIGTERM);
  return new Promise((resolve) => {
    const cancel = afterRunningFor(graceMs, () => resolve(child.exit));
    void child.ended.then(resolve).then(cancel);
  });
}
