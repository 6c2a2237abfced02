import type { ServiceImpl } from "@connectrpc/connect";
import { BaristaError } from "../core/errors.js";
import type { Endpoints } from "../gateway/endpoints.js";
import {
  type CreateInstanceRequest,
  ErrorReason,
  EventType,
  type NodeAgent,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { setAlarm } from "../instances/admission/policy.js";
import { setLease } from "../instances/leases.js";
import type { Services } from "../instances/services.js";
import type { Admission } from "../instances/verb.js";
import { idOf } from "../journal/records.js";
import type { Waker } from "../upkeep/waker.js";
import { present } from "./listings.js";

type SleepCalls = Pick<ServiceImpl<typeof NodeAgent>, "setWake" | "keepAwake" | "getEndpoint">;

/** The calls on what wakes an instance, and on what keeps it awake. */
export function sleepCalls(services: Services, waker: Waker, endpoints?: Endpoints): SleepCalls {
  return {
    setWake: async (request) => present(services, await setAlarm(services, request)),

    async keepAwake({ instanceId, lease, seconds, wake }, { signal }) {
      const record = await setLease(services, instanceId, lease || "client", seconds);
      if (!wake) return present(services, record);
      const use = { action: "wake", wakesAs: "a lease", signal };
      return waker.whenRunning(idOf(record), use, (running) => present(services, running));
    },

    getEndpoint({ instanceId, port }) {
      const record = services.journal.read.instance(instanceId);
      if (endpoints) return endpoints.of(record, port);
      const message = `This node has no gateway. Start it with --gateway, such as 127.0.0.1:8080.`;
      throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
    },
  };
}

/** The ports are kept, since the node may get a gateway at its next start. */
export function reportNoGateway({ spec }: CreateInstanceRequest) {
  return ({ tx, draft: { operation } }: Admission): void => {
    const message = "its ports are not served until the node is started with --gateway";
    const instanceId = spec?.instanceId.toUpperCase();
    operation.degraded = message;
    tx.emit({ type: EventType.DEGRADATION, instanceId, opId: operation.opId, message });
  };
}
