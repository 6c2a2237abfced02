import { constants } from "node:os";
import { create } from "@bufbuild/protobuf";
import {
  type Bootstrap,
  type RunHookResponse,
  RunHookResponseSchema,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { afterRunningFor } from "../kernel/running-time.js";
import { Child } from "./child.js";
import type { Invocation } from "./launch.js";
import { pipes } from "./stdio.js";

const TAIL_BYTES = 4096;

/** Runs a hook or a probe. At the timeout its whole tree is killed, and its output so far kept. */
export async function runToEnd(
  instance: Bootstrap,
  command: Invocation,
  timeoutMs: number,
): Promise<RunHookResponse> {
  const tails = { stdout: Buffer.alloc(0), stderr: Buffer.alloc(0) };
  const child = new Child(
    instance,
    { ...command, stdio: pipes({ hasInput: false }) },
    (channel, data) => {
      tails[channel] = Buffer.concat([tails[channel], data]).subarray(-TAIL_BYTES);
    },
  );
  let timedOut = false;
  const cancel = afterRunningFor(timeoutMs, () => {
    timedOut = !child.exit;
    if (timedOut) child.signalTree(constants.signals.SIGKILL);
  });
  const { code } = await child.ended;
  cancel();
  return create(RunHookResponseSchema, {
    ran: true,
    timedOut,
    exitCode: code,
    stdoutTail: tails.stdout.toString(),
    stderrTail: tails.stderr.toString(),
  });
}
