import { on } from "node:events";
import { Code, ConnectError } from "@connectrpc/connect";
import type { GuestChannel } from "../channel/guest-channel.js";
import { guestUnreachable, quoteGuest } from "../channel/guest-errors.js";
import { BaristaError } from "../core/errors.js";
import { wrongState } from "../core/states.js";
import {
  ErrorReason,
  type Event,
  EventType,
  InstanceState,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import { idOf } from "../journal/records.js";
import type { Services } from "../operations/services.js";

/** The statuses with which a guest turns down a request, as opposed to failing to answer. */
const REFUSALS = [
  Code.InvalidArgument,
  Code.NotFound,
  Code.AlreadyExists,
  Code.PermissionDenied,
  Code.FailedPrecondition,
  Code.ResourceExhausted,
];

/** A checkpoint is soon over, and is not meant to be noticed. */
const BRIEF = [InstanceState.CHECKPOINTING];
export const UNTIL_RESUMED = [
  ...BRIEF,
  InstanceState.PAUSING,
  InstanceState.PAUSED,
  InstanceState.RESUMING,
];

/** The channel to a running instance's guest. The instance counts as in use until the call ends. */
export async function reachGuest(
  services: Services,
  idOrName: string,
  action: string,
  callEnded: AbortSignal,
  waitedOut = BRIEF,
): Promise<GuestChannel> {
  const { journal, activity, sandboxes } = services;
  let record = journal.read.instance(idOrName);
  while (waitedOut.includes(record.instance.state)) {
    await nextStateChange(journal, idOf(record), callEnded);
    record = journal.read.instance(idOf(record));
  }
  if (record.instance.state !== InstanceState.RUNNING) {
    throw wrongState(record.instance, action, ErrorReason.GUEST_UNREACHABLE);
  }
  activity.hold(idOf(record), callEnded);
  return sandboxes.channelTo(record);
}

/** What to tell a client whose call failed in the guest. Nothing of the guest's passes unchecked. */
export function guestFailure(channel: GuestChannel, caught: unknown): BaristaError {
  if (channel.closed.aborted) {
    const message = "The stream was cut, because the instance was paused, captured or stopped.";
    return new BaristaError(ErrorReason.GUEST_UNREACHABLE, message);
  }
  if (caught instanceof ConnectError && REFUSALS.includes(caught.code)) {
    const message = quoteGuest(caught.rawMessage);
    return new BaristaError(ErrorReason.UNSPECIFIED, message, { code: caught.code });
  }
  return guestUnreachable(caught);
}

async function nextStateChange(journal: Journal, instanceId: string, signal: AbortSignal) {
  for await (const [event] of on(journal, "event", { signal }) as AsyncIterable<[Event]>) {
    if (event.instanceId === instanceId && event.type === EventType.STATE_CHANGED) return;
  }
}
