import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import {
  ErrorReason,
  InstanceSchema,
  InstanceState,
  OperationSchema,
  OperationState,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { instanceJson, operationJson } from "./json.js";

test("an instance is flat, with numbers, enum names, epoch seconds and nulls", () => {
  const instance = create(InstanceSchema, {
    spec: {
      instanceId: "ID",
      template: { oci: { image: "app" } },
      process: { args: ["ls"], env: { KEY: "hunter2" } },
    },
    state: InstanceState.STOPPED,
    policy: { name: "box", ttlSeconds: 60n, ports: [{ port: 80 }] },
    stopReason: { requested: true },
    leases: [{ name: "mine", expiresAt: { seconds: 7n, nanos: 9 } }],
  });
  const json = instanceJson(instance);
  expect(json).toMatchObject({
    instance_id: "ID",
    name: "box",
    image: "app",
    command: ["ls"],
    state: "INSTANCE_STATE_STOPPED",
    ttl_seconds: 60,
    ttl_action: "TTL_ACTION_PAUSE",
    ports: [{ port: 80, access: "PORT_ACCESS_UNSPECIFIED", never_wakes: false }],
    stop_reason: { requested: true, exit_code: null, detail: "" },
    leases: [{ name: "mine", expires_at: 7 }],
    ...{ deadline: null, idle_action: null, address: null, egress: null, lineage: null },
  });
  expect(JSON.stringify(json)).not.toContain("hunter2");
});

test("an operation's error is its reason and its message", () => {
  const error = { reason: ErrorReason.NOT_READY, message: "It stopped." };
  const operation = create(OperationSchema, {
    state: OperationState.FAILED,
    error,
    steps: [{ name: "boot" }],
  });
  expect(operationJson(operation)).toMatchObject({
    state: "OPERATION_STATE_FAILED",
    reason: "ERROR_REASON_NOT_READY",
    message: "It stopped.",
    actual_fork_mode: null,
    digest: null,
    steps: [{ name: "boot", done: false, duration_ms: 0 }],
  });
});
