// E2B's timeout is the instance's deadline. The TTL has the same length, and so never ends earlier.
// It takes over when a request has resumed the sandbox, which sets no new deadline.
import { type Timestamp, timestampFromMs, timestampMs } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import type { Instance } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Adapter } from "../adapter.js";
import { ignoring } from "../errors.js";
import { idOf } from "../sandbox.js";

/** Ends the sandbox this many seconds from now. The node takes only a deadline that lies ahead, so 0 counts as one second. */
export async function setTimeoutOf({ node }: Adapter, sandbox: Instance, asked: number) {
  const seconds = Math.max(1, asked);
  const update = () =>
    node.updateInstance({
      instanceId: idOf(sandbox),
      policy: {
        deadline: timestampFromMs(Date.now() + seconds * 1000),
        // The TTL's action is set at the create, and never changes.
        deadlineAction: sandbox.policy?.ttlAction,
        ttlSeconds: BigInt(seconds),
      },
      updateMask: { paths: ["deadline", "deadline_action", "ttl_seconds"] },
    });
  // A short deadline may have passed by the time that the node checks it, so there is a second try.
  return (await update().catch(ignoring(Code.InvalidArgument))) ?? update();
}

export function setDeadline({ node }: Adapter, sandbox: Instance, deadline: Timestamp | undefined) {
  const updateMask = { paths: ["deadline"] };
  return node.updateInstance({ instanceId: idOf(sandbox), policy: { deadline }, updateMask });
}

/** For a paused sandbox, this is about when it was paused. */
export function endMsOf({ policy, ttlDeadline, updatedAt }: Instance): number {
  const end = policy?.deadline ?? ttlDeadline ?? updatedAt;
  return end ? timestampMs(end) : Date.now();
}

export function secondsLeft(sandbox: Instance): number {
  return Math.ceil((endMsOf(sandbox) - Date.now()) / 1000);
}
