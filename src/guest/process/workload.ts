import { constants } from "node:os";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Wakeup } from "../../core/wakeup.js";
import type {
  Bootstrap,
  ExitStatus,
  StopWorkloadRequest,
  WatchWorkloadRequest,
  WatchWorkloadResponseSchema,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { kills, takeUnreportedKill } from "../guards/kills.js";
import { afterRunningFor } from "../kernel/running-time.js";
import { type BufferedChild, startBuffered } from "./buffered-child.js";
import { closeLog, openLog } from "./workload-log.js";

/** Sent output is kept up to this size, which is more than a broken connection can lose. */
const IN_FLIGHT_BYTES = 2 << 20;

export function startWorkload(instance: Bootstrap): BufferedChild {
  const onGone = () => closeLog(instance.kernel);
  return startBuffered(instance, {
    cmd: instance.startCmd,
    stdio: openLog,
    role: "workload",
    onGone,
  });
}

export async function* watchWorkload(
  { staysUp }: Bootstrap,
  { child, output }: BufferedChild,
  { offset: asked, exitOnly, untilNow }: WatchWorkloadRequest,
  streamBroken: AbortSignal,
): AsyncGenerator<MessageInitShape<typeof WatchWorkloadResponseSchema>> {
  const wakeup = new Wakeup();
  // A reader beyond the end gets no output and holds none back, and still learns of the end.
  const from = exitOnly ? Number.POSITIVE_INFINITY : Math.min(Number(asked), output.takenOffset);
  const reader = output.open(from, () => (!exitOnly || output.ended) && wakeup.wake());
  const lastOffset = untilNow ? output.endOffset : Number.POSITIVE_INFINITY;
  // A generator that is stuck on a dead stream never reaches its `finally`, so this cleans up.
  streamBroken.addEventListener("abort", reader.close);
  streamBroken.addEventListener("abort", wakeup.wake);
  if (exitOnly) kills.on("kill", wakeup.wake);
  try {
    while (!streamBroken.aborted && (exitOnly || reader.offset < lastOffset)) {
      const chunk = exitOnly ? undefined : reader.take();
      const killedFor = exitOnly && takeUnreportedKill(streamBroken);
      if (killedFor) {
        yield { killedFor };
      } else if (chunk) {
        yield { offset: BigInt(chunk.offset), output: chunk.data };
        // The node has a copy, so memory images need not carry one.
        output.confirm(Math.max(output.confirmedOffset, chunk.offset - IN_FLIGHT_BYTES));
      } else if (output.ended && !staysUp) {
        return yield { offset: BigInt(output.endOffset), exit: await child.ended };
      } else {
        await wakeup.wait();
      }
    }
  } finally {
    kills.off("kill", wakeup.wake);
    reader.close();
  }
}

/** Gives no `exit` if the workload outlasts the grace period. */
export async function stopWorkload({ child }: BufferedChild, request: StopWorkloadRequest) {
  const { graceMs } = request;
  const signal = request.signal || constants.signals.SIGTERM;
  child.signal(signal);
  const exit = await new Promise<ExitStatus | undefined>((resolve) => {
    const cancel = afterRunningFor(graceMs, () => resolve(child.exit));
    void child.ended.then(resolve).then(cancel);
  });
  return { exit, signal };
}
