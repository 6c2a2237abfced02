import { createServer, type Socket } from "node:net";
import { setFlagsFromString } from "node:v8";
import { WORKLOAD_SOCKET } from "../../core/guest-layout.js";
import { type Bootstrap, Kernel } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { sweepAside } from "../files/held-files.js";
import { Watchdog } from "../guards/watchdog.js";
import type { BufferedChild } from "../process/buffered-child.js";
import { Questions } from "./questions.js";
import { serve } from "./server.js";
import { guestService } from "./service.js";

/** Starts all of the agent that the workload's start does not need. Resolves once the node can call. */
export async function listen(
  instance: Bootstrap,
  workload: BufferedChild,
  workloadSocket?: number,
  bootError?: string,
) {
  if (instance.kernel === Kernel.OLD_GVISOR) sweepAside();
  const { child } = workload;
  const watchdog = new Watchdog(instance, () => (child.exit ? undefined : child.pid));
  const questions = new Questions();
  if (workloadSocket !== undefined) serveWorkload(workloadSocket, questions);
  await serve(instance, guestService(instance, workload, questions, watchdog, bootError));
  // A young generation that never grows keeps the agent's share of a memory image down. This comes
  // last because once any flag is set, V8 refuses the code cache of Node's own modules.
  setFlagsFromString("--semi-space-growth-factor=1");
}

/** Most workloads never call, so what serves them is loaded only when one does. */
function serveWorkload(fd: number, questions: Questions): void {
  const report = ({ message }: Error) =>
    console.error(`Cannot serve ${WORKLOAD_SOCKET}: ${message}`);
  let loaded: Promise<(socket: Socket) => void> | undefined;
  const server = createServer((socket) => {
    socket.on("error", () => {});
    loaded ??= import("./workload-service.js").then((it) => it.workloadHandler(questions));
    loaded.then((accept) => accept(socket), report);
  });
  server.on("error", report).listen({ fd });
}
