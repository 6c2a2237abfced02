import { closeSync, constants, openSync, writeFileSync } from "node:fs";
import { create } from "@bufbuild/protobuf";
import { type Timestamp, timestampMs } from "@bufbuild/protobuf/wkt";
import { invalid, messageOf } from "../../core/errors.js";
import { ENTROPY_BYTES, SHORT_ANSWER, SHORT_REQUEST } from "../../core/short-duties.js";
import {
  type Bootstrap,
  type RestoreDutiesRequest,
  type RestoreDutiesResponse,
  RestoreDutiesResponseSchema,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { orNothing } from "../errors.js";
import { releaseWorkload } from "./hold.js";
import { takeIdentity } from "./identity.js";
import { libc } from "./libc.js";

const RNDADDENTROPY = 0x40085203;
const RNDRESEEDCRNG = 0x5207;
const CLOCK_REALTIME = 0;

/**
 * Reseeds, steps the clock, takes a fork's identity, and only then thaws the workload. A duty that
 * fails is reported, and does not stop the next.
 */
export function runRestoreDuties(instance: Bootstrap, request: RestoreDutiesRequest) {
  const report = refreshKernel(request, instance.hostEntropyAndClock);
  const shortfall = request.identity && takeIdentity(instance, request.identity);
  report.workloadHeld = releaseWorkload();
  report.degraded = [report.degraded, shortfall].filter(Boolean).join("; ");
  return report;
}

/**
 * Gives a function that does the same for the short form of a request, once that is in this buffer, and
 * returns the answer. After a failure it returns none, and leaves it to `runRestoreDuties` to say why.
 */
export function prepareShortDuties(instance: Bootstrap, request: Uint8Array) {
  const { timeAt, poolAt, entropyAt } = SHORT_REQUEST;
  const [time, pool, entropy] = [
    request.subarray(timeAt),
    request.subarray(poolAt),
    request.subarray(entropyAt),
  ];
  const answer = new Uint8Array(SHORT_ANSWER.bytes);
  const clockMs = new Float64Array(answer.buffer, SHORT_ANSWER.clockAt, 1);
  const random = orNothing(openRandomDevice) ?? -1;
  answer[SHORT_ANSWER.isRenewedAt] = instance.hostEntropyAndClock ? 0 : 1;
  return (): Uint8Array | undefined => {
    clockMs[0] = Date.now();
    try {
      if (instance.hostEntropyAndClock) {
        libc.write(random, entropy, ENTROPY_BYTES);
      } else {
        libc.ioctl(random, RNDADDENTROPY, pool);
        reseed(random);
        libc.clockSettime(CLOCK_REALTIME, time);
      }
    } catch {
      return undefined;
    }
    answer[SHORT_ANSWER.wasHeldAt] = releaseWorkload() ? 1 : 0;
    return answer;
  };
}

function refreshKernel(
  { entropy, hostTime }: RestoreDutiesRequest,
  hostEntropyAndClock: boolean,
): RestoreDutiesResponse {
  if (entropy.length === 0) {
    throw invalid("The request has no entropy. Send fresh random bytes with every restore.");
  }
  const report = create(RestoreDutiesResponseSchema);
  const failures: string[] = [];
  const attempt = (consequence: string, duty: () => unknown): boolean => {
    try {
      duty();
      return true;
    } catch (error) {
      failures.push(`${consequence} (${messageOf(error)})`);
      return false;
    }
  };

  if (!hostEntropyAndClock) {
    report.entropyCredited = attempt("entropy was not credited", () => credit(entropy));
  }
  if (report.entropyCredited || attempt("entropy was not mixed in", () => mix(entropy))) {
    report.entropyBytesMixed = entropy.length;
  }
  if (hostTime) report.clockDriftMs = BigInt(Date.now() - timestampMs(hostTime));
  if (hostEntropyAndClock) return report;

  attempt("random numbers were not reseeded and may repeat", () => withRandomDevice(reseed));
  if (hostTime) report.clockStepped = attempt("the clock was not stepped", () => step(hostTime));
  report.degraded = failures.join("; ");
  return report;
}

function credit(entropy: Uint8Array): void {
  // This is the kernel's rand_pool_info: the bits to credit, the size, then the bytes.
  const header = new Uint8Array(Int32Array.of(entropy.length * 8, entropy.length).buffer);
  withRandomDevice((fd) => libc.ioctl(fd, RNDADDENTROPY, Buffer.concat([header, entropy])));
}

function mix(entropy: Uint8Array): void {
  withRandomDevice((fd) => writeFileSync(fd, entropy));
}

/** Until it is reseeded, the generator ignores what was added to its pool. */
function reseed(randomDevice: number): void {
  libc.ioctl(randomDevice, RNDRESEEDCRNG, null);
}

function step({ seconds, nanos }: Timestamp): void {
  libc.clockSettime(CLOCK_REALTIME, BigInt64Array.of(seconds, BigInt(nanos)));
}

function openRandomDevice(): number {
  return openSync("/dev/urandom", constants.O_WRONLY);
}

function withRandomDevice(work: (fd: number) => void): void {
  const fd = openRandomDevice();
  try {
    work(fd);
  } finally {
    closeSync(fd);
  }
}
