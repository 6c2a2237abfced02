import { timestampFromDate } from "@bufbuild/protobuf/wkt";
import { invalid } from "../core/errors.js";
import { InstancePolicySchema, type TtlAction } from "../gen/barista/node/v1alpha1/node_pb.js";
import { wholeBigInt } from "./whole-number.js";

/** The settings of an instance that can be changed at any time. */
export interface PolicyOptions {
  /** A name that serves wherever the id does. An empty one means none. */
  name?: string;
  /** How long it may go without a command or a file call. 0 means for ever. */
  ttlSeconds?: number;
  /** What happens when the TTL is up. At first that is PAUSE. */
  ttlAction?: TtlAction;
  /** A fixed time, which activity does not move. `null` means none. */
  deadline?: Date | null;
  /** What happens at the deadline. At first that is PAUSE. */
  deadlineAction?: TtlAction;
}

export function instancePolicy(options: PolicyOptions) {
  const { name, ttlAction, deadline, deadlineAction } = options;
  if (deadline && Number.isNaN(deadline.getTime())) {
    throw invalid("The deadline is an invalid Date. Give a valid one, or null for none.");
  }
  return {
    name,
    ttlSeconds: wholeBigInt("ttlSeconds", options.ttlSeconds),
    ttlAction,
    deadline: deadline ? timestampFromDate(deadline) : undefined,
    deadlineAction,
  };
}

/** Names the settings that were given, so that the others stay as they are. */
export function updateMask(options: PolicyOptions) {
  const given = InstancePolicySchema.fields.filter(
    ({ localName }) => options[localName as keyof PolicyOptions] !== undefined,
  );
  return { paths: given.map(({ name }) => name) };
}
