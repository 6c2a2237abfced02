// Which node a request of Contract A is for, going by its fields.
import { isMessage, type Message } from "@bufbuild/protobuf";
import {
  BuildTemplateRequestSchema,
  type CreateInstanceRequest,
  CreateInstanceRequestSchema,
  type ForkInstanceRequest,
  ForkInstanceRequestSchema,
  RunInstanceRequestSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";

export interface Addressee {
  /** An instance's id or name. Its node serves the request, if there is such an instance. */
  instance?: string;
  /** A template's name, or a snapshot's id or name. */
  snapshot?: string;
  /** It names something that any node may have, such as an operation. */
  isSought?: boolean;
  create?: CreateInstanceRequest;
  fork?: ForkInstanceRequest;
  /** A name that it gives to an instance. */
  newName?: string;
}

interface Fields {
  instanceId?: string;
  source?: unknown;
  sourceInstanceId?: string;
  sourceSnapshotId?: string;
  snapshotId?: string;
  opId?: string;
  capsuleId?: string;
  policy?: { name: string };
  target?: { case?: string; value?: string };
  frame?: { value?: unknown };
}

/** For a stream, this takes its first frame. */
export function addresseeOf(request: Message | undefined): Addressee {
  if (!request) return {};
  if (isMessage(request, RunInstanceRequestSchema)) return addresseeOf(request.source.value);
  if (isMessage(request, BuildTemplateRequestSchema)) return addresseeOf(request.run);
  // A create that is sent again must reach the node that it has reached before.
  if (isMessage(request, CreateInstanceRequestSchema))
    return { create: request, instance: request.spec?.instanceId, newName: request.policy?.name };

  const fields = request as Fields;
  if (isMessage(fields.frame?.value)) return addresseeOf(fields.frame.value);
  const { target, source } = fields;
  const either = typeof source === "string" ? source.trim() : "";
  const snapshot = (
    fields.snapshotId ||
    fields.sourceSnapshotId ||
    (target?.case === "snapshotId" && target.value) ||
    either
  ).trim();
  const [, owner] = /^([^/]+)\//.exec(snapshot) ?? [];
  return {
    instance:
      fields.instanceId ||
      fields.sourceInstanceId ||
      (target?.case === "instanceId" && target.value) ||
      owner ||
      either,
    snapshot: owner ? "" : snapshot,
    isSought: !!(fields.opId || fields.capsuleId || (snapshot && !owner)),
    fork: isMessage(request, ForkInstanceRequestSchema) ? request : undefined,
    newName: fields.policy?.name,
  };
}
