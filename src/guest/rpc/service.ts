import type { Bootstrap, GuestAgent } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { changePath, makeDirectory, makeSymlink, movePath, removePath } from "../files/folders.js";
import { listFolder } from "../files/list-folder.js";
import { bindOfferedMounts, deleteStandIns } from "../files/offered-mounts.js";
import { readFile, statPath } from "../files/read-file.js";
import { watchFolder } from "../files/watch-folder.js";
import { writeFile } from "../files/write-file.js";
import { readLimits } from "../guards/read-limits.js";
import type { Watchdog } from "../guards/watchdog.js";
import { holdWorkload } from "../kernel/hold.js";
import { libc } from "../kernel/libc.js";
import { runRestoreDuties } from "../kernel/restore-duties.js";
import { getUser } from "../kernel/users.js";
import type { BufferedChild } from "../process/buffered-child.js";
import { exec } from "../process/exec.js";
import { Hooks } from "../process/hooks.js";
import { ProcessTable } from "../process/process-table.js";
import { Readiness } from "../process/readiness.js";
import { stopWorkload, watchWorkload } from "../process/workload.js";
import type { Handler } from "./grpc.js";
import type { Questions } from "./questions.js";
import { tunnel } from "./tunnel.js";

type Methods = typeof GuestAgent.method;
export type GuestService = { [Name in keyof Methods]: Handler<Methods[Name]> };

export function guestService(
  instance: Bootstrap,
  workload: BufferedChild,
  questions: Questions,
  watchdog: Watchdog,
  bootError?: string,
): GuestService {
  const table = new ProcessTable(instance);
  const hooks = new Hooks(instance);
  const readiness = new Readiness(instance);

  return {
    async health({ runReadyCmd }) {
      if (runReadyCmd) await readiness.probe();
      const startError = bootError ?? (instance.staysUp ? "" : workload.child.startError);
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
    listDirectory: (request, closed) => listFolder(instance, request, closed),
    makeDirectory: (request) => makeDirectory(instance, request),
    makeSymlink: (request) => makeSymlink(instance, request),
    movePath: (request) => movePath(instance, request),
    changePath: (request) => changePath(instance, request),
    removePath: (request, closed) => removePath(instance, request, closed),
    watchPath: (request, closed) => watchFolder(instance, request, closed),
    getUser: (request) => getUser(instance, request),
    tunnel,
    watchQuestions: (_, closed) => questions.watch(closed),
    answerQuestion(answer) {
      questions.answer(answer);
      return {};
    },
    runHook: (request) => hooks.run(request),
    runRestoreDuties: (request) => runRestoreDuties(instance, request),
    reconfigure({ memoryMib, mountPaths, standIns }) {
      instance.memoryMib = memoryMib;
      bindOfferedMounts(mountPaths);
      deleteStandIns(standIns);
      return {};
    },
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
