import { Code } from "@connectrpc/connect";
import type { ErrorDetail } from "../gen/barista/node/v1alpha1/node_pb.js";
import { ErrorReason, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";

const usualCode: Record<ErrorReason, Code> = {
  [ErrorReason.UNSPECIFIED]: Code.Internal,
  [ErrorReason.INVALID_SPEC]: Code.InvalidArgument,
  [ErrorReason.TEMPLATE_NOT_FOUND]: Code.NotFound,
  [ErrorReason.BUNDLE_MISMATCH]: Code.FailedPrecondition,
  [ErrorReason.CPU_CLASS_MISMATCH]: Code.FailedPrecondition,
  [ErrorReason.CAPABILITY_MISSING]: Code.FailedPrecondition,
  [ErrorReason.CONCURRENT_OPERATION]: Code.FailedPrecondition,
  [ErrorReason.GUEST_UNREACHABLE]: Code.Unavailable,
  [ErrorReason.HOOK_TIMEOUT]: Code.DeadlineExceeded,
  [ErrorReason.RESOURCES_EXHAUSTED]: Code.ResourceExhausted,
  [ErrorReason.SNAPSHOT_INVALIDATED]: Code.FailedPrecondition,
  [ErrorReason.SUBSTRATE_UNAVAILABLE]: Code.Unavailable,
  [ErrorReason.CURSOR_TOO_OLD]: Code.FailedPrecondition,
  [ErrorReason.SNAPSHOT_NAME_CONFLICT]: Code.AlreadyExists,
  [ErrorReason.FORK_MODE_UNAVAILABLE]: Code.FailedPrecondition,
  [ErrorReason.CAPSULE_VERIFICATION_FAILED]: Code.DataLoss,
  [ErrorReason.CAPSULE_INCOMPATIBLE]: Code.FailedPrecondition,
  [ErrorReason.CAPSULE_NOT_FOUND]: Code.NotFound,
  [ErrorReason.OBJECT_STORE_UNAVAILABLE]: Code.FailedPrecondition,
  [ErrorReason.EPOCH_REVOKED]: Code.FailedPrecondition,
  [ErrorReason.FLEET_UNAVAILABLE]: Code.Unavailable,
  [ErrorReason.INSTANCE_HELD]: Code.FailedPrecondition,
  [ErrorReason.INSTANCE_NOT_FOUND]: Code.NotFound,
  [ErrorReason.SNAPSHOT_NOT_FOUND]: Code.NotFound,
  [ErrorReason.NODE_DRAINING]: Code.ResourceExhausted,
  [ErrorReason.NOT_READY]: Code.FailedPrecondition,
  [ErrorReason.READY_TIMEOUT]: Code.DeadlineExceeded,
};

export interface BaristaErrorOptions {
  /** The gRPC status. The default is the one that usually goes with the reason. */
  code?: Code;
  cause?: unknown;
  /** The instance's state, if that is what rules the request out. */
  state?: InstanceState;
}

/** The one error class. Its message names the cause and the next step; code tests its reason. */
export class BaristaError extends Error {
  override readonly name = "BaristaError";
  readonly reason: ErrorReason;
  readonly code: Code;
  /** Set if the instance's state rules the request out, and then it is that state. */
  readonly state?: InstanceState;

  constructor(reason: ErrorReason, message: string, options: BaristaErrorOptions = {}) {
    super(message, { cause: options.cause });
    this.reason = reason;
    this.state = options.state || undefined;
    this.code = options.code ?? (this.state ? Code.FailedPrecondition : usualCode[reason]);
  }

  /** JSON.stringify would leave out the message. Enums have their names, as in the API's JSON. */
  toJSON() {
    const { name, message, reason, code, state } = this;
    return {
      name,
      message,
      reason: `ERROR_REASON_${ErrorReason[reason]}`,
      code: Code[code],
      state: state && `INSTANCE_STATE_${InstanceState[state]}`,
    };
  }

  /** The error of an operation that has failed. */
  static of({ reason, message, state }: ErrorDetail): BaristaError {
    return new BaristaError(reason, message, { state });
  }

  /** Turns whatever was caught into a BaristaError. */
  static from(caught: unknown): BaristaError {
    if (caught instanceof BaristaError) return caught;
    const message = messageOf(caught);
    // Programs that the node drives report a full disk only in words.
    if (/no space left on device|disk is full|disk quota exceeded/i.test(message)) {
      const advice = `${message}. Free some space on the node's disk and try again.`;
      return new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, advice, { cause: caught });
    }
    if (hasErrno(caught, "EMLINK")) {
      const advice = `${message}. As many forks and snapshots share one file as the node's file system allows. Delete some, or make a new template from the image.`;
      return new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, advice, { cause: caught });
    }
    return new BaristaError(ErrorReason.UNSPECIFIED, message, { cause: caught });
  }
}

export function invalid(message: string): BaristaError {
  return new BaristaError(ErrorReason.INVALID_SPEC, message);
}

export function notFound(message: string): BaristaError {
  return new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.NotFound });
}

export function forbidden(message: string): BaristaError {
  return new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.PermissionDenied });
}

export function messageOf(caught: unknown): string {
  return caught instanceof Error ? caught.message : String(caught);
}

/** Whether a failed system call failed with one of these codes, such as `ENOENT`. */
export function hasErrno(caught: unknown, ...codes: string[]): boolean {
  return caught instanceof Error && "code" in caught && codes.includes(String(caught.code));
}
