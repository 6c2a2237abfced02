import { create } from "@bufbuild/protobuf";
import type { CallOptions } from "@connectrpc/connect";
import type { GuestChannel, GuestClient } from "../../src/channel/guest-channel.js";
import * as guest from "../../src/gen/barista/guest/v1alpha1/guest_pb.js";
import type { Witness } from "./witness.js";
import type { Memory, World } from "./world.js";

type UsedByNode =
  | "health"
  | "runHook"
  | "runRestoreDuties"
  | "stopWorkload"
  | "watchWorkload"
  | "watchQuestions"
  | "signalProcess"
  | "listProcesses";

/** A channel to the agent in an instance's sandbox. One that is frozen does not answer. */
export function simulatedChannel(world: World, witness: Witness, instanceId: string): GuestChannel {
  const closing = new AbortController();
  const sandbox = () => world.machines.get(instanceId)?.sandbox;

  function reachMemory(): Memory {
    if (closing.signal.aborted) throw new Error("The channel was closed.");
    const found = sandbox();
    if (!found || found.isFrozen) throw new Error("The guest does not answer.");
    return found.memory;
  }

  const call = <T>(name: string, { signal }: CallOptions = {}, effect: (memory: Memory) => T) =>
    world.call(`${name} ${instanceId}`, () => effect(reachMemory()), { signal });

  const nextChange = (signal: AbortSignal | undefined) =>
    new Promise<void>((resolve) => {
      const wake = () => {
        world.waiters.delete(wake);
        signal?.removeEventListener("abort", wake);
        resolve();
      };
      world.waiters.add(wake);
      signal?.addEventListener("abort", wake);
    });

  const client: Pick<GuestClient, UsedByNode> = {
    health: (_, options) =>
      call("health", options, () =>
        create(guest.HealthResponseSchema, { ready: world.random.chance(world.readyRate) }),
      ),

    listProcesses: (_, options) =>
      call("listProcesses", options, () => create(guest.ListProcessesResponseSchema)),

    signalProcess: () => Promise.reject(new Error("A simulated guest has no commands.")),

    runRestoreDuties: ({ identity }, options) =>
      call("duties", options, (memory) => {
        memory.token = identity?.token ?? memory.token;
        return create(guest.RestoreDutiesResponseSchema);
      }),

    reconfigure: (_, options) =>
      call("reconfigure", options, () => create(guest.ReconfigureResponseSchema)),

    async runHook({ kind }, options) {
      const isQuiesced = kind === guest.HookKind.PRE_SNAPSHOT;
      try {
        return await call(
          isQuiesced ? "pre-snapshot hook" : "post-restore hook",
          options,
          (memory) => {
            memory.isQuiesced = isQuiesced;
            const exitCode = Number(world.random.chance(world.faultRate));
            return create(guest.RunHookResponseSchema, { ran: true, exitCode });
          },
        );
      } catch (error) {
        // A node that has tried the hook and been failed by the world owes no more than a report.
        const found = sandbox();
        if (found && !found.isFrozen && !isQuiesced) found.memory.isQuiesced = false;
        throw error;
      }
    },

    stopWorkload: (_, options) =>
      call("stopWorkload", options, (memory) => {
        if (memory.exitCode === undefined) witness.onMemoryLost(instanceId);
        memory.exitCode ??= 143;
        world.wake();
        return create(guest.StopWorkloadResponseSchema, { exit: { code: memory.exitCode } });
      }),

    // Its workload asks nothing.
    async *watchQuestions(_, options) {
      while (!options?.signal?.aborted) await nextChange(options?.signal);
      yield* [];
    },

    async *watchWorkload(_, options) {
      const memory = await call("watchWorkload", options, (found) => found);
      while (memory.exitCode === undefined) {
        options?.signal?.throwIfAborted();
        if (reachMemory() !== memory) throw new Error("The connection was reset.");
        await nextChange(options?.signal);
      }
      // The news takes time to arrive, in which the instance may have moved on.
      await world.clock.sleep(world.random.below(20), options?.signal);
      yield create(guest.WatchWorkloadResponseSchema, { exit: { code: memory.exitCode } });
    },
  };

  return {
    client: client as GuestClient,
    closed: closing.signal,
    async connected() {},
    whileFrozen: (work) => work(),
    close() {
      closing.abort("closed");
      world.wake();
    },
  };
}
