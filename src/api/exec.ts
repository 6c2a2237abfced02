import { constants } from "node:os";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { invalid } from "../core/errors.js";
import { newId } from "../core/ids.js";
import type { ExecFrameSchema as GuestFrameSchema } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import type { ExecFrame, ExecFrameSchema } from "../gen/barista/node/v1alpha1/processes_pb.js";
import type { Services } from "../operations/services.js";
import { guestFailure, reachGuest } from "./guest-access.js";
import { NODE_STOPPING } from "./shutdown.js";

const SIGNAL_TIMEOUT_MS = 10_000;

/** Runs a command in a guest. The two contracts number their fields differently, so frames are copied. */
export async function* exec(
  services: Services,
  frames: AsyncIterable<ExecFrame>,
  clientGone: AbortSignal,
): AsyncGenerator<MessageInitShape<typeof ExecFrameSchema>> {
  const input = frames[Symbol.asyncIterator]();
  const first: ExecFrame | undefined = (await input.next()).value;
  if (first?.frame.case !== "start") throw invalid("The first frame of an Exec must be `start`.");
  const { instanceId, cmd, env, workdir, pty, termSize, user } = first.frame.value;
  if (!instanceId || cmd.length === 0) throw invalid("An Exec needs an instance and a command.");
  const channel = reachGuest(services, instanceId, "run a command in", clientGone);
  const processId = newId();
  const refusal = new AbortController();

  async function* toGuest(): AsyncGenerator<MessageInitShape<typeof GuestFrameSchema>> {
    const size = { rows: termSize?.rows, cols: termSize?.cols };
    const value = { cmd, env, workdir, pty, termSize: size, user, processId, userActivity: true };
    yield { frame: { case: "start", value } };
    for await (const { frame } of { [Symbol.asyncIterator]: () => input }) {
      if (frame.case === "stdin") yield { frame };
      if (frame.case === "resize") {
        yield {
          frame: { case: "resize", value: { rows: frame.value.rows, cols: frame.value.cols } },
        };
      }
      if (frame.case === "start") refusal.abort(invalid("An Exec takes only one `start` frame."));
    }
  }

  // A command ends with its client. A pause closes the channel instead, and ends no process. This is
  // a listener because a client that dies with output backed up never resumes the generator.
  const signal = AbortSignal.any([clientGone, refusal.signal]);
  function kill(): void {
    // A node that stops leaves commands running, as one that crashes does.
    if (clientGone.reason === NODE_STOPPING) return;
    const request = { processId, signal: constants.signals.SIGKILL };
    channel.client.signalProcess(request, { timeoutMs: SIGNAL_TIMEOUT_MS }).catch(() => {});
  }
  signal.addEventListener("abort", kill);

  try {
    for await (const { frame } of channel.client.exec(toGuest(), { signal })) {
      if (frame.case === "stdout" || frame.case === "stderr") yield { frame };
      if (frame.case !== "exit") continue;
      signal.removeEventListener("abort", kill);
      yield {
        frame: { case: "exit", value: { code: frame.value.code, signal: frame.value.signal } },
      };
      return;
    }
    throw new Error("its stream ended without an exit status");
  } catch (error) {
    throw refusal.signal.aborted ? refusal.signal.reason : guestFailure(channel, error);
  }
}
