import type { Bootstrap } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import { Child, type ChildOptions } from "./child.js";
import { OutputBuffer } from "./output-buffer.js";

const OUTPUT_LIMIT_BYTES = 4 << 20;

/** A process whose life and output do not depend on any stream. */
export interface HostedProcess {
  child: Child;
  output: OutputBuffer;
}

/** The process waits while its buffer is full. */
export function hostProcess(instance: Bootstrap, options: ChildOptions): HostedProcess {
  const output = new OutputBuffer(OUTPUT_LIMIT_BYTES);
  const child: Child = new Child(instance, options, (channel, data) => {
    output.append(channel, data);
    if (output.full) child.pauseOutput();
  });
  output.onRoom = () => child.resumeOutput();
  void child.ended.then(() => output.end());
  return { child, output };
}
