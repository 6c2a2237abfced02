// The agent inside a sandbox. Its one argument is the path of a Bootstrap message.

import { access, readFileSync } from "node:fs";
import { fromBinary } from "@bufbuild/protobuf";
import { BootstrapSchema, Kernel } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import { sweepAside } from "./files/held-files.js";
import { prepareRoot } from "./files/prepare-root.js";
import { Watchdog } from "./guards/watchdog.js";
import { dropAdminForChildren } from "./kernel/identity.js";
import { isLinux } from "./kernel/kind.js";
import { lowerOwnOomScore } from "./kernel/oom-scores.js";
import { startWorkload } from "./process/workload.js";
import { Questions } from "./rpc/questions.js";
import { listenForWorkload } from "./rpc/workload-socket.js";

const instance = fromBinary(BootstrapSchema, readFileSync(process.argv[2] ?? ""));

// The sandbox ends with the agent, so a `pkill node` inside it must not end the agent. SIGUSR1 would
// open Node's debugger.
process.title = "barista-agent";
for (const signal of ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"]) {
  process.on(signal, () => {});
}
process.umask(0o022);
// Process 1's own output becomes the workload's log, and a write to that could wait for the agent itself.
if (process.pid === 1) console.error = () => {};

if (instance.hostEntropyAndClock) dropAdminForChildren();
if (isLinux(instance.kernel)) {
  lowerOwnOomScore();
  // A sync needs a thread, and Node.js aborts if it is refused one, as at the limit of processes.
  process.env.UV_THREADPOOL_SIZE = "1";
  access("/", () => {});
}
prepareRoot(instance);
if (instance.kernel === Kernel.OLD_GVISOR) sweepAside();
const questions = new Questions();
listenForWorkload(async () =>
  (await import("./rpc/workload-service.js")).workloadHandler(questions),
);
const workload = startWorkload(instance);
const watchdog = new Watchdog(instance, () =>
  workload.child.exit ? undefined : workload.child.pid,
);

// An agent that cannot listen crashes. Later errors are only logged, since a crash ends the sandbox.
void listen().then(() => {
  process.stderr.on("error", () => {});
  process.on("uncaughtException", (error) => console.error(error));
});

/** These modules load while the workload starts, and not before. */
async function listen(): Promise<void> {
  const { serve } = await import("./rpc/server.js");
  const { guestService } = await import("./rpc/service.js");
  await serve(instance, guestService(instance, workload, questions, watchdog));
}
