import { Code, ConnectError } from "@connectrpc/connect";
import type { GuestChannel } from "../channel/guest-channel.js";
import { guestUnreachable, quoteGuest } from "../channel/guest-errors.js";
import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Rescues } from "../instances/rescue.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Journal } from "../journal/journal.js";
import { idOf } from "../journal/records.js";
import type { Waker } from "../sleep/waker.js";

/** The statuses with which a guest turns down a request, as opposed to failing to answer. */
const REFUSALS = [
  Code.InvalidArgument,
  Code.NotFound,
  Code.AlreadyExists,
  Code.PermissionDenied,
  Code.FailedPrecondition,
  Code.ResourceExhausted,
];

export interface ReachOptions {
  /** Whether the call resumes an instance that has wake_on_use. The default is that it does. */
  wakes?: boolean;
  /** Otherwise it waits for somebody else to resume it. The default is to refuse. */
  waitsOutPause?: boolean;
  /** The call only looks: it neither wakes the instance nor keeps it awake. */
  isPassive?: boolean;
  /** The call only reads files, and takes a stopped instance too. */
  allowStopped?: boolean;
}

/** Gives the channel to a running instance's guest. The instance is in use until the signal aborts. */
export type Reach = (
  idOrName: string,
  action: string,
  signal: AbortSignal,
  options?: ReachOptions,
) => Promise<GuestChannel>;

export interface ReachNeeds {
  journal: Journal;
  sandboxes: Sandboxes;
  waker: Waker;
  rescues: Rescues;
}

/** The calls of a caller that only looks are all passive. */
export function reachGuests(needs: ReachNeeds, onlyLooks: boolean): Reach {
  const { journal, sandboxes, waker, rescues } = needs;
  return async (idOrName, action, signal, given = {}) => {
    const options = onlyLooks ? { ...given, isPassive: true, wakes: false } : given;
    const { waitsOutPause, isPassive, wakes = !isPassive, allowStopped } = options;
    const record = journal.read.instance(idOrName);
    const rescue = allowStopped && (await rescues.channelTo(idOf(record), signal));
    if (rescue) return rescue;
    const wakeReason =
      wakes && record.instance.policy?.wakeOnUse ? "a command or a file call" : undefined;
    const use = { action, wakeReason, waitsOutPause, isPassive, signal };
    return waker.whenRunning(idOf(record), use, (running) => sandboxes.channelTo(running));
  };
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
