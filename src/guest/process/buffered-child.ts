import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { Child, type ChildOptions } from "./child.js";
import { OutputBuffer } from "./output-buffer.js";

const OUTPUT_LIMIT_BYTES = 4 << 20;

/** A process whose output goes to a buffer, so that it does not depend on any stream. */
export interface BufferedChild {
  child: Child;
  output: OutputBuffer;
}

/** The process waits while its buffer is full. */
export function startBuffered(instance: Bootstrap, options: ChildOptions): BufferedChild {
  const output = new OutputBuffer(OUTPUT_LIMIT_BYTES);
  const child: Child = new Child(instance, options, (channel, data) => {
    output.append(channel, data);
    if (output.full) child.pauseOutput();
  });
  output.onRoom = () => child.resumeOutput();
  void child.ended.then(() => output.end());
  return { child, output };
}
