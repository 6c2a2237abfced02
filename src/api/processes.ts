import type { ServiceImpl } from "@connectrpc/connect";
import { quoteGuest } from "../channel/guest-errors.js";
import { invalid } from "../core/errors.js";
import { InstanceState, type NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../journal/records.js";
import type { LogStore } from "../logs/log-store.js";
import type { ExecNeeds } from "./exec.js";
import { checkProcessId, exec, exitOf } from "./exec.js";
import { guestFailure, type Reach } from "./guest-access.js";
import { fieldsOf, validTime } from "./guest-replies.js";
import { askGuest } from "./transfer.js";

const MAX_FEED_BYTES = 1 << 20;
/** In these states no more output comes unless somebody starts the instance again. */
const OVER = [InstanceState.STOPPED, InstanceState.FAILED, InstanceState.DESTROYED];

type ProcessCalls = Pick<
  ServiceImpl<typeof NodeAgent>,
  "exec" | "listProcesses" | "signalProcess" | "feedProcess" | "readLogs"
>;

/** The calls on an instance's commands, and on its workload's output. */
export function processCalls(
  needs: ExecNeeds & { logs: Pick<LogStore, "read"> },
  reach: Reach,
): ProcessCalls {
  const { journal, logs } = needs;

  return {
    exec: (frames, { signal }) => exec(needs, reach, frames, signal),

    async listProcesses({ instanceId, pid, isUse }, { signal }) {
      const channel = await reach(instanceId, "list the commands of", signal, {
        isPassive: !isUse,
      });
      const { processes } = await askGuest(channel, signal, (guest, options) =>
        guest.listProcesses({ pid }, options),
      );
      return {
        processes: processes.map((info) => ({
          ...fieldsOf(info),
          processId: quoteGuest(info.processId),
          commandLine: quoteGuest(info.commandLine),
          exit: info.exit && exitOf(info.exit, journal.read.instance(instanceId)),
          startedAt: validTime(info.startedAt),
        })),
      };
    },

    async signalProcess({ instanceId, processId, signal: number }, { signal }) {
      const request = { processId: checkProcessId(processId), signal: number, mustExist: true };
      const channel = await reach(instanceId, "signal a command of", signal);
      return askGuest(channel, signal, (guest, options) => guest.signalProcess(request, options));
    },

    async feedProcess({ instanceId, processId, resize, stdin, endInput }, { signal }) {
      if (stdin.length > MAX_FEED_BYTES)
        throw invalid(`Send at most ${MAX_FEED_BYTES} bytes at once.`);
      const request = { processId: checkProcessId(processId), stdin, endInput };
      const channel = await reach(instanceId, "give input to a command of", signal);
      // A command may take its input as slowly as it likes.
      return channel.client
        .feedProcess({ ...request, resize: resize && fieldsOf(resize) }, { signal })
        .catch((error) => Promise.reject(guestFailure(channel, error)));
    },

    async *readLogs({ instanceId, follow }, { signal }) {
      const id = idOf(journal.read.instance(instanceId));
      const goesOn = () => follow && !OVER.includes(journal.read.instance(id).instance.state);
      for await (const data of logs.read(id, goesOn, signal)) yield { data };
    },
  };
}
