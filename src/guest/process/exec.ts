import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { invalid } from "../../core/errors.js";
import type { ExecFrame, ExecFrameSchema } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { statusError } from "../errors.js";
import { Attachment } from "./attachment.js";
import type { ProcessTable } from "./process-table.js";

/** Starts or finds the command that a stream asks for, and joins the two until either ends. */
export async function* exec(
  table: ProcessTable,
  requests: AsyncIterable<ExecFrame>,
  streamBroken: AbortSignal,
): AsyncGenerator<MessageInitShape<typeof ExecFrameSchema>> {
  const frames = requests[Symbol.asyncIterator]();
  const first: IteratorResult<ExecFrame, undefined> = await frames.next();
  const frame = first.value?.frame;
  if (frame?.case !== "start" && frame?.case !== "attach") {
    throw invalid("The first frame of an Exec must be `start` or `attach`.");
  }
  if (streamBroken.aborted) return;
  const isStart = frame.case === "start";
  const command = isStart ? table.start(frame.value) : table.find(frame.value.processId);
  const { output } = command;
  const offset = isStart ? 0 : Number(frame.value.outputOffset ?? output.confirmedOffset);
  if (!isStart && !command.detachable) {
    throw statusError(Code.FailedPrecondition, "That command was not started as a detachable one.");
  }
  if (offset > output.takenOffset) {
    const message = `The command has sent ${output.takenOffset} bytes, and not ${offset}. If the instance was rolled back, attach anew.`;
    throw statusError(Code.FailedPrecondition, message);
  }

  const client = command.client(frame.value.clientId);
  const attachment = new Attachment(command, client, offset, streamBroken);
  attachment.listen(frames);
  for await (const reply of attachment.replies()) yield { frame: reply };
}
