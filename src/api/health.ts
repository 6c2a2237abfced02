import { once } from "node:events";
import type { ServiceImpl } from "@connectrpc/connect";
import { notFound } from "../core/errors.js";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  Health,
  HealthCheckResponse_ServingStatus as Status,
} from "../gen/grpc/health/v1/health_pb.js";

const KNOWN_SERVICES = ["", NodeAgent.typeName, Health.typeName];

/** A node is SERVING from when it listens until it is told to stop. */
export function healthService(stopping: AbortSignal): ServiceImpl<typeof Health> {
  function statusOf(service: string): Status {
    if (!KNOWN_SERVICES.includes(service)) return Status.SERVICE_UNKNOWN;
    return stopping.aborted ? Status.NOT_SERVING : Status.SERVING;
  }

  return {
    check({ service }) {
      const status = statusOf(service);
      if (status !== Status.SERVICE_UNKNOWN) return { status };
      throw notFound(`There is no such service. Ask about "${NodeAgent.typeName}", or name none.`);
    },
    async *watch({ service }, { signal }) {
      const status = statusOf(service);
      yield { status };
      const over = AbortSignal.any([stopping, signal]);
      if (!over.aborted) await once(over, "abort");
      if (statusOf(service) !== status) yield { status: statusOf(service) };
    },
  };
}
