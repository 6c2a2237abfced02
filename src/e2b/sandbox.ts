// An E2B sandbox is an instance that has these labels.
import { Code } from "@connectrpc/connect";
import type { Connection } from "../client/connection.js";
import { isUlid } from "../core/ids.js";
import { type Instance, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { ignoring } from "./errors.js";

type Client = { node: Connection["rpc"] };

/** A fork inherits every label and can drop none, so each sandbox has all of them. */
export const LABELS = {
  /** The instance's own id. A fork that another client makes has its parent's, and so is no sandbox. */
  sandbox: "e2b.sandbox",
  template: "e2b.template",
  /** A JSON object. */
  metadata: "e2b.metadata",
  /** The create's idempotency key and the hash of its request, or nothing. */
  request: "e2b.request",
  /** Where commands start, if its template says. */
  workdir: "e2b.workdir",
};

/** An instance that is stopped still has its disk, which is what E2B calls paused without memory. */
const STATES: Partial<Record<InstanceState, "running" | "paused">> = {
  [InstanceState.STARTING]: "running",
  [InstanceState.RUNNING]: "running",
  [InstanceState.CHECKPOINTING]: "running",
  [InstanceState.RESUMING]: "running",
  [InstanceState.PAUSING]: "paused",
  [InstanceState.PAUSED]: "paused",
  [InstanceState.STOPPING]: "paused",
  [InstanceState.STOPPED]: "paused",
  [InstanceState.FAILED]: "paused",
};

/** It is in lower case, since it becomes a part of host names. */
export function idOf({ spec }: Instance): string {
  return spec?.instanceId.toLowerCase() ?? "";
}

export function labelOf({ spec }: Instance, label: keyof typeof LABELS): string {
  return spec?.labels[LABELS[label]] ?? "";
}

export function metadataOf(sandbox: Instance): Record<string, string> {
  return JSON.parse(labelOf(sandbox, "metadata") || "{}");
}

/** A sandbox that has been killed has no state. */
export function stateOf({ state }: { state?: InstanceState }) {
  return state ? STATES[state] : undefined;
}

/** Whether the instance was made through this API. It may have been destroyed since. */
export function isSandbox(instance: Instance): boolean {
  return labelOf(instance, "sandbox") === idOf(instance);
}

export async function findSandbox({ node }: Client, id: string): Promise<Instance | undefined> {
  if (!isUlid(id)) return undefined;
  const instance = await node.getInstance({ instanceId: id }).catch(ignoring(Code.NotFound));
  return instance && isSandbox(instance) && stateOf(instance) ? instance : undefined;
}

/** The oldest comes first. */
export async function allSandboxes(
  { node }: Client,
  states: InstanceState[] = Object.keys(STATES).map(Number),
): Promise<Instance[]> {
  const { instances } = await node.listInstances({ states });
  return instances.filter(isSandbox);
}
