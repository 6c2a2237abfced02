import { setImmediate } from "node:timers/promises";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { invalid } from "../core/errors.js";
import type { ExecFrame, ExecFrameSchema } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import type { Child } from "./child.js";
import type { ProcessTable } from "./process-table.js";

/** Starts the command that a stream asks for, and joins the two until either ends. */
export async function* exec(
  table: ProcessTable,
  requests: AsyncIterable<ExecFrame>,
  streamBroken: AbortSignal,
  noteUserActivity: () => void,
): AsyncGenerator<MessageInitShape<typeof ExecFrameSchema>> {
  const frames = requests[Symbol.asyncIterator]();
  const first: IteratorResult<ExecFrame, undefined> = await frames.next();
  if (first.value?.frame.case !== "start") {
    throw invalid("The first frame of an Exec must be `start`.");
  }
  const start = first.value.frame.value;
  const { child, output } = table.start(start);
  const onInput = start.userActivity ? noteUserActivity : () => {};
  onInput();

  const detach = new AbortController();
  streamBroken.addEventListener("abort", () => detach.abort(streamBroken.reason));
  if (streamBroken.aborted) return;
  forwardInput(frames, child, streamBroken, onInput).catch((error) => detach.abort(error));

  for await (const { channel, data } of output.read(0, detach.signal)) {
    yield { frame: { case: channel, value: data } };
  }
  detach.signal.throwIfAborted();
  yield { frame: { case: "exit", value: await child.ended } };
  output.clear();
}

async function forwardInput(
  frames: AsyncIterator<ExecFrame>,
  child: Child,
  streamBroken: AbortSignal,
  onInput: () => void,
): Promise<void> {
  for (let next = await frames.next(); !next.done; next = await frames.next()) {
    const { frame } = next.value;
    if (frame.case === "start") {
      throw invalid("An Exec takes only one `start` frame.");
    }
    if (frame.case === "resize") child.resize(frame.value);
    if (frame.case === "stdin") {
      onInput();
      await child.writeStdin(frame.value);
    }
  }
  // A broken stream ends its frames just as a half-close does, and says so a moment later.
  await setImmediate();
  if (!streamBroken.aborted) await child.endStdin();
}
