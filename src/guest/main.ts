// The agent inside a sandbox. Its one argument is the path of a Bootstrap message.
//
// The workload waits for all that this file imports. So that must not include the larger modules of
// Node.js, such as `node:net` and `node:crypto`.

import { access, readFileSync } from "node:fs";
import { fromBinary } from "@bufbuild/protobuf";
import { BootstrapSchema } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import { prepareRoot } from "./files/prepare-root.js";
import { dropAdminForChildren } from "./kernel/identity.js";
import { isLinux } from "./kernel/kind.js";
import { lowerOwnOomScore } from "./kernel/oom-scores.js";
import { startWorkload } from "./process/workload.js";
import { openWorkloadSocket } from "./rpc/workload-socket.js";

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
const bootError = prepareRoot(instance);
const workloadSocket = openWorkloadSocket();
const workload = startWorkload(instance);

// An agent that cannot listen crashes. Later errors are only logged, since a crash ends the sandbox.
void startTheRest().then(() => {
  process.stderr.on("error", () => {});
  process.on("uncaughtException", (error) => console.error(error));
});

/** These modules load while the workload starts, and not before. */
async function startTheRest(): Promise<void> {
  const { listen } = await import("./rpc/listen.js");
  await listen(instance, workload, workloadSocket, bootError);
}
