import { once } from "node:events";
import { get } from "node:http";
import { json } from "node:stream/consumers";
import { z } from "zod";
import { withDeadline } from "../../core/deadline.js";
import { BaristaError, messageOf } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { ARCH } from "../../host/machine.js";
import { ask, openCommand, unavailable } from "./docker.js";

const STATS_TIMEOUT_MS = 10_000;

const failureSchema = z.object({ ServerErrors: z.array(z.string()).min(1) });
const infoSchema = z.object({
  ServerVersion: z.string(),
  OSType: z.string(),
  Architecture: z.string(),
  MemoryLimit: z.boolean(),
  CpuCfsQuota: z.boolean(),
  PidsLimit: z.boolean(),
});
/** A container that has just ended has no figures. */
const statsSchema = z.object({
  memory_stats: z.object({ usage: z.number().default(0) }),
  pids_stats: z.object({ current: z.number().default(0) }),
  cpu_stats: z.object({ cpu_usage: z.object({ total_usage: z.number().default(0) }) }),
});

/** The engine's version. It throws unless the engine can run this node's images within limits. */
export async function checkEngine(): Promise<string> {
  const answer = JSON.parse((await ask(["info", "--format={{json .}}"])).join(""));
  const failure = failureSchema.safeParse(answer).data;
  if (failure) throw unavailable(failure.ServerErrors.join("; "));

  const info = infoSchema.parse(answer);
  const platform = `${info.OSType}/${info.Architecture}`;
  if (platform !== `linux/${ARCH}`) {
    throw unfit(`Docker runs ${platform}. Point DOCKER_HOST at an engine for linux/${ARCH}.`);
  }
  // Docker would only warn, and run the container without the limit.
  if (!(info.MemoryLimit && info.CpuCfsQuota && info.PidsLimit)) {
    throw unfit("Docker cannot limit memory, CPU and processes. Enable those cgroup controllers.");
  }
  return info.ServerVersion;
}

/** `docker stats` rounds its figures and has no total of CPU time, so this asks the API. */
export async function statsOf(container: string) {
  const { socket, stderr } = openCommand(["system", "dial-stdio"]);
  stderr.resume();
  const path = `/containers/${container}/stats?stream=false&one-shot=true`;
  try {
    const answer = await withDeadline(STATS_TIMEOUT_MS, new AbortController().signal, (signal) =>
      once(get({ path, signal, createConnection: () => socket }), "response").then(([response]) =>
        json(response),
      ),
    );
    const stats = statsSchema.safeParse(answer).data;
    return {
      memoryBytes: BigInt(stats?.memory_stats.usage ?? 0),
      cpuSeconds: (stats?.cpu_stats.cpu_usage.total_usage ?? 0) / 1e9,
      tasks: stats?.pids_stats.current ?? 0,
    };
  } catch (error) {
    throw unavailable(messageOf(error), error);
  } finally {
    socket.destroy();
  }
}

/** Whether the kernel has killed one of the container's processes for memory since it last started. */
export async function ranOutOfMemory(container: string): Promise<boolean> {
  const format = "--format={{.State.OOMKilled}} {{.State.StartedAt}}";
  const [state = ""] = await ask(["container", "inspect", format, container]);
  const [wasKilled, startedAt] = state.split(" ");
  if (wasKilled === "true") return true;
  // Older engines set that flag only when the container ends. The event takes a moment to get there.
  const period = [`--since=${startedAt}`, "--until=-500ms"];
  const filters = [`--filter=container=${container}`, "--filter=event=oom"];
  return (await ask(["events", ...period, ...filters])).length > 0;
}

function unfit(message: string): BaristaError {
  return new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
}
