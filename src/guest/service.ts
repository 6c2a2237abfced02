import type { Bootstrap, GuestAgent } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import { exec } from "./exec.js";
import { folderCalls } from "./folders.js";
import type { Handler } from "./grpc.js";
import { holdWorkload } from "./hold.js";
import { Hooks } from "./hooks.js";
import type { HostedProcess } from "./hosted-process.js";
import { libc } from "./libc.js";
import { ProcessTable } from "./process-table.js";
import type { Questions } from "./questions.js";
import { readFile, statPath } from "./read-file.js";
import { readLimits } from "./read-limits.js";
import { Readiness } from "./readiness.js";
import { runRestoreDuties } from "./restore-duties.js";
import { tunnel } from "./tunnel.js";
import type { Watchdog } from "./watchdog.js";
import { stopWorkload, watchWorkload } from "./workload.js";
import { writeFile } from "./write-file.js";

type Methods = typeof GuestAgent.method;
export type GuestService = { [Name in keyof Methods]?: Handler<Methods[Name]> };

export function guestService(
  instance: Bootstrap,
  workload: HostedProcess,
  questions: Questions,
  watchdog: Watchdog,
): GuestService {
  const table = new ProcessTable(instance);
  const hooks = new Hooks(instance);
  const readiness = new Readiness(instance);

  return {
    async health({ runReadyCmd }) {
      if (runReadyCmd) await readiness.probe();
      const startError = instance.staysUp ? "" : workload.child.startError;
      return { alive: true, ...readiness.verdict, startError };
    },
    exec: (frames, closed) => exec(table, frames, closed),
    listProcesses: ({ pid }) => ({ processes: table.list(pid) }),
    feedProcess: (request) => table.feed(request).then(() => ({})),
    signalProcess(request) {
      table.signal(request);
      return {};
    },
    watchWorkload: (request, closed) => watchWorkload(instance, workload, request, closed),
    stopWorkload: (request) => stopWorkload(workload, request),
    readFile: (request) => readFile(instance, request),
    writeFile: (frames) => writeFile(instance, frames),
    statPath: ({ path }) => statPath(instance, path),
    ...folderCalls(instance),
    tunnel,
    watchQuestions: (_, closed) => questions.watch(closed),
    answerQuestion(answer) {
      questions.answer(answer);
      return {};
    },
    runHook: (request) => hooks.run(request),
    runRestoreDuties: (request) => runRestoreDuties(instance, request),
    async syncDisk(request) {
      if (request.holdWorkload) holdWorkload();
      await libc.sync();
      return {};
    },
    readLimits: () => readLimits(instance.kernel),
    freeMemory({ bytes }) {
      watchdog.freeMemory(Number(bytes));
      return {};
    },
  };
}
