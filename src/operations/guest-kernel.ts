// What a guest's kernel needs before its sandbox stands still, and after.
import { randomBytes } from "node:crypto";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { Code, ConnectError } from "@connectrpc/connect";
import { guestUnreachable, quoteGuest } from "../channel/guest-errors.js";
import { TOKEN_HEADER } from "../core/guest-layout.js";
import type { Run } from "./run.js";
import { sandboxOf } from "./sandboxes.js";

const DUTIES_TIMEOUT_MS = 30_000;
const SYNC_TIMEOUT_MS = 120_000;
const ENTROPY_BYTES = 32;

/** Makes the disk stand alone, without the cache in the guest's memory. */
export async function syncGuestDisk(run: Run): Promise<void> {
  if (!run.runtime.hasOwnKernel) return;
  await run.guest
    .syncDisk({}, { signal: run.signal, timeoutMs: SYNC_TIMEOUT_MS })
    .catch((error) => {
      run.degrade(`the disk may lack the guest's last writes: ${guestUnreachable(error).message}`);
    });
}

/** Lets a frozen sandbox go on. A clock of its own has stood still meanwhile. */
export async function thaw(run: Run): Promise<void> {
  await run.runtime.snapshots?.thaw(sandboxOf(run.record));
  run.services.sandboxes.closeChannel(run.instanceId);
  if (run.runtime.hasOwnKernel) await runRestoreDuties(run);
}

/**
 * Has the guest reseed and step its clock, and returns its figures. The reply also proves that the
 * network is back.
 */
export async function runRestoreDuties(run: Run): Promise<string | undefined> {
  try {
    // The time is read once there is a connection, which can take long.
    await run.services.sandboxes.channelTo(run.record).connected();
    const done = await askForDuties(run);
    if (done.degraded) run.degrade(quoteGuest(done.degraded));
    return [
      `entropy_bytes_mixed=${done.entropyBytesMixed}`,
      `entropy_credited=${done.entropyCredited}`,
      `clock_drift_ms=${done.clockDriftMs}`,
      `clock_stepped=${done.clockStepped}`,
    ].join(" ");
  } catch (error) {
    const failure = guestUnreachable(error);
    // A fork is of no use until it has its own token.
    if (run.record.inheritedToken || !(await run.runtime.isAlive(run.instanceId))) throw failure;
    run.degrade(`the restore duties may not have run: ${failure.message}`);
    return undefined;
  }
}

function askForDuties({ record, guest, services, signal, instanceId }: Run) {
  const request = {
    entropy: randomBytes(ENTROPY_BYTES),
    hostTime: timestampFromMs(services.clock.now()),
  };
  const options = { signal, timeoutMs: DUTIES_TIMEOUT_MS };
  if (!record.inheritedToken) return guest.runRestoreDuties(request, options);

  const { bootstrap, guestAddress: address } = sandboxOf(record);
  const { token, env } = bootstrap;
  const asFork = {
    ...request,
    identity: { token, env, address, hostname: instanceId.toLowerCase() },
  };
  const headers = { [TOKEN_HEADER]: record.inheritedToken };
  return guest.runRestoreDuties(asFork, { ...options, headers }).catch((error) => {
    // A node that has died since may have got this far.
    if (ConnectError.from(error).code !== Code.Unauthenticated) throw error;
    return guest.runRestoreDuties(asFork, options);
  });
}
