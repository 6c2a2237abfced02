// What a guest's kernel needs before its sandbox stands still, and after.

import { randomBytes } from "node:crypto";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { Code, ConnectError } from "@connectrpc/connect";
import { guestUnreachable, quoteGuest } from "../../channel/guest-errors.js";
import { invalid } from "../../core/errors.js";
import { TOKEN_HEADER } from "../../core/guest-layout.js";
import { milestone } from "../../core/milestones.js";
import { ENTROPY_BYTES, readShortAnswer, shortRequest } from "../../core/short-duties.js";
import type { RestoreDutiesResponse } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import {
  RestoreDutiesDatagramSchema,
  RestoreDutiesResponseSchema,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { sandboxOf } from "../sandboxes.js";
import type { Run } from "../verb.js";

const DUTIES_TIMEOUT_MS = 30_000;

/** Makes the disk stand alone, without any cache in the guest's memory. */
export async function flushGuest(run: Run, before: "save" | "release"): Promise<void> {
  const sandbox = run.target.sandbox;
  const shortfall = await run.target.runtime.flush?.(
    sandbox,
    () => run.target.guest,
    before,
    run.signal,
  );
  if (shortfall) run.degrade(shortfall);
}

/** Lets a frozen sandbox go on. */
export async function thawSandbox(run: Run): Promise<void> {
  const thawed = await run.target.runtime.snapshots?.thaw(run.target.sandbox);
  await closeChannelUnlessKept(run);
  if (thawed?.needsRestoreDuties) await runRestoreDuties(run);
}

/** Closing the channel first tells its clients that they may attach again, which a reset would not. */
export async function closeChannelUnlessKept({ target }: Run): Promise<void> {
  if (!(await target.runtime.snapshots?.keepsConnections(target.sandbox))) target.closeChannel();
}

/**
 * Has the guest reseed and step its clock, and returns its figures. The reply also proves that the
 * network is back.
 */
export async function runRestoreDuties(run: Run): Promise<string | undefined> {
  try {
    const done = (await askByDatagram(run).catch(() => undefined)) ?? (await askByGrpc(run));
    if (done.degraded) run.degrade(quoteGuest(done.degraded));
    return [
      `entropy_bytes_mixed=${done.entropyBytesMixed}`,
      `entropy_credited=${done.entropyCredited}`,
      `clock_drift_ms=${done.clockDriftMs}`,
      `clock_stepped=${done.clockStepped}`,
      `workload_held=${done.workloadHeld}`,
    ].join(" ");
  } catch (error) {
    const failure = guestUnreachable(error);
    // A fork is of no use until it has its own token.
    if (run.target.record.inheritedToken || !(await run.target.isAlive())) throw failure;
    run.degrade(`the restore duties may not have run: ${failure.message}`);
    return undefined;
  }
}

/** Tells the agent in restored memory of a size that it may not know, and of what has changed in its mounts. */
export async function reconfigure(run: Run, standIns: Uint8Array[] = []): Promise<void> {
  const { record, runtime, sandbox } = run.target;
  const { resources, bootResources } = sandbox;
  const hasGrown = runtime.capabilities.liveResize && resources.memMib > bootResources.memMib;
  const mayHaveNewMounts = record.inheritedToken && sandbox.mounts.length > 0;
  if (!hasGrown && !mayHaveNewMounts && standIns.length === 0) return;
  const request = {
    memoryMib: resources.memMib,
    mountPaths: sandbox.bootstrap.mountPaths,
    standIns,
  };
  try {
    await run.target.guest.reconfigure(request, {
      signal: run.signal,
      timeoutMs: DUTIES_TIMEOUT_MS,
    });
  } catch (error) {
    const { code, rawMessage } = ConnectError.from(error);
    if (mayHaveNewMounts)
      throw invalid(`The fork cannot have its mounts: ${quoteGuest(rawMessage)}`);
    // The agent of release 0.1.0 has no limit of its own to raise.
    if (hasGrown && code !== Code.Unimplemented)
      run.degrade(
        `the guest may keep to its old memory limit until the next resume: ${quoteGuest(rawMessage)}`,
      );
  }
}

async function askByDatagram(run: Run): Promise<RestoreDutiesResponse | undefined> {
  const sandbox = run.target.sandbox;
  const token = run.target.record.inheritedToken || sandbox.bootstrap.token;
  const request = await dutiesOf(run);
  const datagram = create(RestoreDutiesDatagramSchema, { token, request });
  const question = Buffer.concat([
    ...(request.identity ? [] : [shortRequest(token, request.entropy, request.hostTime)]),
    toBinary(RestoreDutiesDatagramSchema, datagram),
  ]);
  const answer = await run.target.runtime.askAgent?.(sandbox, question);
  milestone("The agent does the restore duties");
  if (!answer) return undefined;
  return (
    readShortAnswer(answer, request.hostTime) ?? fromBinary(RestoreDutiesResponseSchema, answer)
  );
}

async function askByGrpc(run: Run): Promise<RestoreDutiesResponse> {
  const { signal } = run;
  const { record, guest, channel } = run.target;
  // The time is read once there is a connection, which can take long.
  await channel.connected();
  const options = { signal, timeoutMs: DUTIES_TIMEOUT_MS };
  if (!record.inheritedToken) return guest.runRestoreDuties(await dutiesOf(run), options);

  const headers = { [TOKEN_HEADER]: record.inheritedToken };
  return guest
    .runRestoreDuties(await dutiesOf(run), { ...options, headers })
    .catch(async (error) => {
      // An earlier try may have got this far, and its answer was lost.
      if (ConnectError.from(error).code !== Code.Unauthenticated) throw error;
      return guest.runRestoreDuties(await dutiesOf(run), options);
    });
}

async function dutiesOf({ target, clock }: Run) {
  const { record, id } = target;
  const { bootstrap, guestAddress: address } = sandboxOf(record);
  const { token, env } = bootstrap;
  const hostname = id.toLowerCase();
  const identity = record.inheritedToken
    ? { token, env, address, hostname, authority: await target.authority() }
    : undefined;
  return { entropy: randomBytes(ENTROPY_BYTES), hostTime: timestampFromMs(clock.now()), identity };
}
