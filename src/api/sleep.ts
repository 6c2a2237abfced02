import type { ServiceImpl } from "@connectrpc/connect";
import { BaristaError } from "../core/errors.js";
import type { Endpoints } from "../gateway/endpoints.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import { ErrorReason, type NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../journal/records.js";
import { Settings, type SettingsNeeds } from "../sleep/settings.js";
import type { Waker } from "../sleep/waker.js";
import type { PresentNeeds } from "./listings.js";
import { present } from "./listings.js";

type SleepCalls = Pick<
  ServiceImpl<typeof NodeAgent>,
  "updateInstance" | "setWake" | "keepAwake" | "getEndpoint"
>;

export interface SleepNeeds extends PresentNeeds, SettingsNeeds {
  waker: Waker;
  /** Absent if the node has no gateway. */
  endpoints?: Endpoints;
}

/** The calls on what wakes an instance, and on what keeps it awake. */
export function sleepCalls(needs: SleepNeeds, caller: Caller): SleepCalls {
  const { journal, waker, endpoints } = needs;
  const settings = new Settings(needs);
  return {
    updateInstance: async (request) => present(needs, await settings.update(request, caller)),

    setWake: async (request) => present(needs, await settings.setAlarm(request)),

    async keepAwake({ instanceId, lease, seconds, wake }, { signal }) {
      const record = await settings.setLease(instanceId, lease || "client", seconds);
      if (!wake) return present(needs, record);
      const use = { action: "wake", wakeReason: "a lease", signal };
      return waker.whenRunning(idOf(record), use, (running) => present(needs, running));
    },

    getEndpoint({ instanceId, port }) {
      const record = journal.read.instance(instanceId);
      if (endpoints) return endpoints.of(record, port);
      const message = `This node has no gateway. Start it with --gateway, such as 127.0.0.1:8080.`;
      throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
    },
  };
}
