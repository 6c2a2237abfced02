// The restore duties in a form that the agent can hand to its kernel as it is.
//
// After a restore, each piece of code that the agent runs must first be paged in, or translated by an
// emulator, and protobuf's is most of that. So the usual request also comes with fixed offsets, at the
// start of its datagram. To an agent that does not know this form, it is a field that protobuf skips.
import { create } from "@bufbuild/protobuf";
import { type Timestamp, timestampMs } from "@bufbuild/protobuf/wkt";
import {
  type RestoreDutiesResponse,
  RestoreDutiesResponseSchema,
} from "../gen/barista/guest/v1alpha1/guest_pb.js";

export const ENTROPY_BYTES = 32;

/** The first byte says that field 3 follows, and so is the format. The second is that field's length. */
export const SHORT_REQUEST = {
  mark: (3 << 3) | 2,
  lengthAt: 1,
  /** A `struct timespec`. */
  timeAt: 2,
  /** A `struct rand_pool_info`, which ends with the entropy. */
  poolAt: 18,
  entropyAt: 26,
  /** The token takes the rest of the field. */
  tokenAt: 26 + ENTROPY_BYTES,
};

/** No protobuf message begins with this mark. The clock is a float64, of ms before it was stepped. */
export const SHORT_ANSWER = { mark: 0, isRenewedAt: 1, wasHeldAt: 2, clockAt: 8, bytes: 16 };

/** The most that one byte can say in protobuf. */
const MAX_FIELD_BYTES = 127;

/** What goes in front of a RestoreDutiesDatagram that has no identity. It is empty if the token is too long. */
export function shortRequest(token: string, entropy: Uint8Array, time: Timestamp): Buffer {
  const { mark, lengthAt, timeAt, poolAt, entropyAt, tokenAt } = SHORT_REQUEST;
  const bytes = Buffer.concat([Buffer.alloc(tokenAt), Buffer.from(token)]);
  if (bytes.length - timeAt > MAX_FIELD_BYTES) return Buffer.alloc(0);
  bytes[0] = mark;
  bytes[lengthAt] = bytes.length - timeAt;
  bytes.writeBigInt64LE(time.seconds, timeAt);
  bytes.writeInt32LE(time.nanos, timeAt + 8);
  bytes.writeInt32LE(8 * ENTROPY_BYTES, poolAt);
  bytes.writeInt32LE(ENTROPY_BYTES, poolAt + 4);
  bytes.set(entropy, entropyAt);
  return bytes;
}

/** The report in an answer, if that has the short form. `time` is the request's. */
export function readShortAnswer(
  answer: Uint8Array,
  time: Timestamp,
): RestoreDutiesResponse | undefined {
  const { mark, isRenewedAt, wasHeldAt, clockAt, bytes } = SHORT_ANSWER;
  if (answer.length !== bytes || answer[0] !== mark) return undefined;
  const clockMs = Buffer.from(answer).readDoubleLE(clockAt);
  return create(RestoreDutiesResponseSchema, {
    entropyBytesMixed: ENTROPY_BYTES,
    entropyCredited: !!answer[isRenewedAt],
    clockStepped: !!answer[isRenewedAt],
    clockDriftMs: BigInt(clockMs - timestampMs(time)),
    workloadHeld: !!answer[wasHeldAt],
  });
}
