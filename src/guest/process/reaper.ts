import { create } from "@bufbuild/protobuf";
import { type ExitStatus, ExitStatusSchema } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { libc } from "../kernel/libc.js";

const WNOHANG = 1;

const waiting = new Map<number, (exit: ExitStatus) => void>();

// One signal may stand for several children. An agent that is process 1 also inherits orphans.
process.on("SIGCHLD", () => {
  const result = new Int32Array(1);
  for (;;) {
    const pid = libc.waitpid(-1, result, WNOHANG);
    if (pid <= 0) return;
    const status = result[0] ?? 0;
    const signal = status & 0x7f;
    const code = signal ? 128 + signal : (status >> 8) & 0xff;
    const report = waiting.get(pid);
    waiting.delete(pid);
    report?.(create(ExitStatusSchema, { code, signal }));
  }
});

/** Reports a child's exit. It must be called in the same turn of the event loop as the spawn. */
export function onExit(pid: number, report: (exit: ExitStatus) => void): void {
  waiting.set(pid, report);
}
