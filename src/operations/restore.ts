import { randomBytes } from "node:crypto";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { guestUnreachable, quoteGuest } from "../channel/guest-errors.js";
import { EventType } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Run } from "./run.js";

const DUTIES_TIMEOUT_MS = 30_000;
const ENTROPY_BYTES = 32;

/** Has the guest reseed and step its clock. Its reply also proves that the network is back. */
export async function runRestoreDuties(run: Run): Promise<void> {
  const request = {
    entropy: randomBytes(ENTROPY_BYTES),
    hostTime: timestampFromMs(run.services.clock.now()),
  };
  try {
    const options = { signal: run.signal, timeoutMs: DUTIES_TIMEOUT_MS };
    const done = await run.guest.runRestoreDuties(request, options);
    if (done.degraded) run.degrade(quoteGuest(done.degraded));
    const figures = [
      `entropy_bytes_mixed=${done.entropyBytesMixed}`,
      `entropy_credited=${done.entropyCredited}`,
      `clock_drift_ms=${done.clockDriftMs}`,
      `clock_stepped=${done.clockStepped}`,
    ];
    run.emit(EventType.RESTORED, figures.join(" "));
  } catch (error) {
    const failure = guestUnreachable(error);
    if (!(await run.runtime.isAlive(run.instanceId))) throw failure;
    run.degrade(`the restore duties may not have run: ${failure.message}`);
  }
}
