import { Code } from "@connectrpc/connect";
import { perform } from "../../client/operations.js";
import { notFound } from "../../core/errors.js";
import { isUp } from "../../core/states.js";
import { fromConnectError } from "../../core/wire-errors.js";
import {
  ErrorReason,
  type Instance,
  InstanceState,
  SnapshotKind,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Adapter } from "../adapter.js";
import { ignoring, refusal } from "../errors.js";
import { findSandbox, idOf, stateOf } from "../sandbox.js";
import { secondsLeft, setDeadline, setTimeoutOf } from "./timeouts.js";

/** The reasons for which a resume turns saved memory down. */
const MEMORY_REFUSED = [
  ErrorReason.SNAPSHOT_INVALIDATED,
  ErrorReason.BUNDLE_MISMATCH,
  ErrorReason.CPU_CLASS_MISMATCH,
];

export async function getSandbox(adapter: Adapter, id: string): Promise<Instance> {
  const sandbox = await findSandbox(adapter, id);
  if (sandbox) return sandbox;
  throw notFound(`There is no sandbox "${id}". It may have been killed, or have timed out.`);
}

/** Changes to one sandbox take turns, since each sets both its state and its deadline. */
export function changeSandbox<T>(
  adapter: Adapter,
  id: string,
  change: (sandbox: Instance) => Promise<T>,
): Promise<T> {
  return adapter.turns
    .take(`sandbox ${id.toLowerCase()}`, async () => change(await getSandbox(adapter, id)))
    .catch(async (caught) => {
      // If a kill has cancelled the change, the client is told that the sandbox is gone.
      await getSandbox(adapter, id);
      throw caught;
    });
}

/** It takes no turn, since a destroy cancels whatever else is under way. */
export async function kill(adapter: Adapter, instanceId: string): Promise<void> {
  await perform(adapter.connection, "destroyInstance", { instanceId });
}

export async function pause(adapter: Adapter, sandbox: Instance, keepMemory: boolean) {
  const instanceId = idOf(sandbox);
  // A paused sandbox stays until it is killed, whereas a deadline destroys an instance in any state.
  await setDeadline(adapter, sandbox, undefined);
  try {
    const request = { instanceId, keepMemory, requireMemory: keepMemory, fromAnyState: false };
    await perform(adapter.connection, "pauseInstance", request);
  } catch (caught) {
    if (stateOf(fromConnectError(caught)) === "paused") {
      throw refusal(Code.AlreadyExists, `Sandbox ${instanceId} is paused already.`);
    }
    // A deadline that has passed meanwhile is refused, and the TTL then ends the sandbox.
    await setDeadline(adapter, sandbox, sandbox.policy?.deadline).catch(() => {});
    throw caught;
  }
}

/** Resumes a paused sandbox. The timeout of a running one only ever grows. */
export async function connect(
  adapter: Adapter,
  sandbox: Instance,
  timeout: number,
  wantsMemory: boolean,
): Promise<void> {
  if (!isUp(sandbox.state)) await wake(adapter, sandbox, wantsMemory);
  else if (secondsLeft(sandbox) > timeout) return;
  await setTimeoutOf(adapter, sandbox, timeout);
}

export async function setSandboxTimeout(adapter: Adapter, sandbox: Instance, timeout: number) {
  if (stateOf(sandbox) === "paused") {
    const message = `Sandbox ${idOf(sandbox)} is paused, and so has no timeout. Give one to Sandbox.connect().`;
    throw refusal(Code.FailedPrecondition, message);
  }
  await setTimeoutOf(adapter, sandbox, timeout);
}

async function wake(adapter: Adapter, sandbox: Instance, wantsMemory: boolean): Promise<void> {
  const { node } = adapter;
  const instanceId = idOf(sandbox);
  if (sandbox.state === InstanceState.PAUSING) {
    // Whether there is memory to ask for is known only when the pause has ended.
    await node.waitUntilReady({ instanceId }).catch(ignoring(Code.FailedPrecondition));
  }
  const { snapshots } = await node.listSnapshots({ instanceId });
  const memory = snapshots.find(
    ({ origin, kind }) => origin === SnapshotOrigin.PAUSE && kind === SnapshotKind.MEMORY_AND_DISK,
  );
  if (memory && !wantsMemory) {
    const { snapshotId } = memory;
    await perform(adapter.connection, "deleteSnapshot", { snapshotId }).catch(
      ignoring(Code.NotFound),
    );
  }
  try {
    const target = { case: "instanceId", value: instanceId } as const;
    const request = { target, requireMemory: !!memory && wantsMemory };
    await perform(adapter.connection, "resumeInstance", request);
  } catch (caught) {
    const { reason, state, message } = fromConnectError(caught);
    if (MEMORY_REFUSED.includes(reason)) {
      const advice = `Connect with onResume: "reboot" to boot the sandbox from its disk.`;
      throw refusal(Code.FailedPrecondition, `${message} ${advice}`);
    }
    if (state !== InstanceState.STOPPED && state !== InstanceState.FAILED) throw caught;
    await perform(adapter.connection, "startInstance", { instanceId });
  }
}
